// Activations. A row is f32, or f16 if only matmuls take it in, and is padded with zeros to whole k-blocks.
#pragma once
#include "reduce.cuh"

// Inputs in a k-block: the unit in which matmuls walk K.
constexpr u32 K_BLOCK = 128;

struct Rows {
    u8* data;
    u32 width;
    u32 is_half;

    __device__ u32 padded() const { return (width + K_BLOCK - 1) / K_BLOCK * K_BLOCK; }
    __device__ float* floats(u32 row) const { return reinterpret_cast<float*>(data) + u64(row) * padded(); }
    __device__ u16* halves(u32 row) const { return reinterpret_cast<u16*>(data) + u64(row) * padded(); }

    __device__ float load(u32 row, u32 column) const { return is_half ? from_half(halves(row)[column]) : floats(row)[column]; }

    __device__ void store(u32 row, u32 column, float x) const {
        if (is_half) halves(row)[column] = to_half(x);
        else floats(row)[column] = x;
    }
};

// An RMS norm, or none if `gains` is null. Gains are padded as rows are.
struct Norm {
    const float* gains;
    float epsilon;
    u32 unused;

    // 1 / RMS. An overflowed sum would scale the row to zeros and hide the fault, so the last term makes it NaN.
    __device__ float factor(float sum_of_squares, u32 width) const {
        return rsqrtf(sum_of_squares / width + epsilon) + sum_of_squares * 0.0f;
    }
};

// The whole thread block writes one padded row to `into` as f16, through the norm if there is one.
template <int THREADS> INLINE void row_to_half(const Rows& rows, u32 row, const Norm& norm, void* into) {
    if (rows.is_half) {
        const uint4* from = reinterpret_cast<const uint4*>(rows.halves(row));
#pragma unroll 1
        for (u32 i = threadIdx.x; i < rows.padded() / 8; i += THREADS) static_cast<uint4*>(into)[i] = from[i];
        return;
    }
    const float4* from = reinterpret_cast<const float4*>(rows.floats(row));
    float factor = 1;
    if (norm.gains) {
        float squares = 0;
        for (u32 i = threadIdx.x; i < rows.padded() / 4; i += THREADS) {
            float4 x = from[i];
            squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        }
        factor = norm.factor(block_reduce<THREADS>(squares, Sum()), rows.width);
    }
    for (u32 i = threadIdx.x; i < rows.padded() / 4; i += THREADS) {
        float4 x = from[i];
        float4 gain = norm.gains ? reinterpret_cast<const float4*>(norm.gains)[i] : float4{1, 1, 1, 1};
        static_cast<uint2*>(into)[i] = {to_halves(x.x * factor * gain.x, x.y * factor * gain.y),
                                        to_halves(x.z * factor * gain.z, x.w * factor * gain.w)};
    }
}
