// The few PTX instructions that C++ has no spelling for without toolkit headers. Halves travel as raw bits.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

// Turing has no cp.async and no 16-deep mma.
#define TURING (__CUDA_ARCH__ < 800)

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr float MAX_FLOAT = 3.4028234664e38f;

INLINE bool is_finite(float x) { return fabsf(x) <= MAX_FLOAT; }

INLINE u16 to_half(float x) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

INLINE float from_half(u16 half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

INLINE u32 to_halves(float low, float high) {
    u32 pair;
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(to_half(low)), "h"(to_half(high)));
    return pair;
}

INLINE void from_halves(uint4 halves, float (&numbers)[8]) {
    const u32 pairs[4] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
    for (int i = 0; i < 8; i++) numbers[i] = from_half(pairs[i / 2] >> (i % 2 * 16));
}

// `kind` is 0 for f32, 1 for f16 and 2 for bf16.
INLINE float load_float(const void* numbers, u64 index, u32 kind) {
    if (kind == 0) return static_cast<const float*>(numbers)[index];
    u16 bits = static_cast<const u16*>(numbers)[index];
    return kind == 1 ? from_half(bits) : __uint_as_float(u32(bits) << 16);
}

INLINE u32 add_halves(u32 a, u32 b) {
    u32 sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

INLINE u32 mul_halves(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// (a & mask) | bits, in one instruction.
INLINE u32 mask_and_set(u32 a, u32 mask, u32 bits) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(bits));
    return result;
}

INLINE float exp2_approx(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

// sums[16 × 8] += a[16 × 16] · b[16 × 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a[0], a[2]: row g        a[1], a[3]: row g + 8       b0, b1: column g
//   a[0], a[1] and b0 share one pair of depths, and a[2], a[3] and b1 another
//   sums[0], sums[1]: row g, columns 2t and 2t + 1       sums[2], sums[3]: the same of row g + 8
// Which depths those are does not matter as long as both sides agree, so kernels give each lane consecutive ones.
INLINE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TURING
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Loads what is read once, past the L1 cache. Volatile, so that it is issued where it is written and not at its use.
INLINE void load_streaming(uint4& into, const void* from) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(into.x), "=r"(into.y), "=r"(into.z), "=r"(into.w)
                 : "l"(from));
}

INLINE void load_streaming(uint2& into, const void* from) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(into.x), "=r"(into.y) : "l"(from));
}

// Loads what another block of this kernel wrote, which this SM's L1 cache may not know of.
INLINE float4 load_fresh(const float4* from) {
    float4 x;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                 : "l"(from)
                 : "memory");
    return x;
}

INLINE void start_copy(uint4* shared, const uint4* global) {
#if TURING
    *shared = __ldg(global);
#else
    u32 address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
#endif
}

INLINE void commit_copies() {
#if !TURING
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int STILL_PENDING> INLINE void await_copies() {
#if !TURING
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
#endif
}
