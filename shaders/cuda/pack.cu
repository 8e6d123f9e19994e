// Repacks uploaded slabs into the layout of matrix.cuh, and makes the head's int4 copy. Runs only while loading, and is
// bound by the upload. A thread owns a few inputs of one output; the grid is (outputs, inputs).
#include "matrix.cuh"

constexpr int THREADS = 128;

struct Slab {
    Matrix matrix;
    // Dense: [output][input]. Quantized: words [input / per word][output].
    const void* numbers;
    // [input / group][output].
    const u16* scales;
    const u8* zeros;
    u32 first_output, outputs;
    // The first is a multiple of eight, and of the group size.
    u32 first_input, inputs;
    // Dense: as `load_float` takes it. Quantized: the group size, a multiple of the matrix's own.
    u32 kind_or_group;
    u32 unused;
};

KERNEL(THREADS) pack_dense(const Slab slab) {
    const u32 output = blockIdx.x, input = 8 * (blockIdx.y * THREADS + threadIdx.x);
    if (input >= slab.inputs) return;
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        x[i] = input + i < slab.inputs ? load_float(slab.numbers, u64(output) * slab.inputs + input + i, slab.kind_or_group) : 0;
    }
    WeightRow(slab.matrix, slab.first_output + output).halves(slab.first_input + input) = {
        to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(x[4], x[5]), to_halves(x[6], x[7])};
}

// A thread takes 32 inputs, which lie in one group.
KERNEL(THREADS) pack_quantized(const Slab slab) {
    const u32 output = blockIdx.x * THREADS + threadIdx.x, first = 32 * blockIdx.y, per_word = 32 / slab.matrix.bits;
    if (output >= slab.outputs) return;
    const WeightRow place(slab.matrix, slab.first_output + output);
    const u32* word = static_cast<const u32*>(slab.numbers) + u64(first / per_word) * slab.outputs + output;
#pragma unroll 1
    for (u32 input = first; input < first + 32; input += per_word, word += slab.outputs) {
        if (per_word == 8) place.set_nibbles(slab.first_input + input, *word);
        else place.set_bytes(slab.first_input + input, *word);
    }
    if (first % (K_BLOCK / slab.matrix.groups) == 0) {
        u64 group = u64(first / slab.kind_or_group) * slab.outputs + output;
        place.set_group(slab.first_input + first, slab.scales[group], slab.zeros[group], per_word == 8);
    }
}

struct Screening {
    Matrix head, copy;
    // Each token's largest rounding step. Zeroed beforehand.
    float* steps;
};

// A thread rounds one block of one token.
KERNEL(THREADS) pack_screen(const Screening op) {
    const u32 token = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * K_BLOCK;
    if (token >= op.head.width) return;
    const WeightRow from(op.head, token), into(op.copy, token);
    float x[8], low = 0, high = 0;
#pragma unroll 1
    for (u32 input = first; input < first + K_BLOCK; input += 8) {
        from_halves(from.halves(input), x);
#pragma unroll
        for (int i = 0; i < 8; i++) low = fminf(low, x[i]), high = fmaxf(high, x[i]);
    }
    // One f16 up from the nearest, so that the levels always span the range and none is clipped.
    const u16 scale = to_half((high - low) / 15) + 1;
    const float step = from_half(scale), per_step = 1 / step, zero = rintf(-low * per_step);
    into.set_group(first, scale, u32(zero), true);
    // Positive floats order as their bits do.
    atomicMax(reinterpret_cast<u32*>(op.steps + token), __float_as_uint(step));
#pragma unroll 1
    for (u32 input = first; input < first + K_BLOCK; input += 8) {
        from_halves(from.halves(input), x);
        u32 levels = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) levels |= min(__float2uint_rn(x[i] * per_step + zero), 15u) << (4 * i);
        into.set_nibbles(input, levels);
    }
}
