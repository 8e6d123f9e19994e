// The PTX instructions that C++ has no spelling for without toolkit headers. An f16 travels as raw bits: one in a u16, or
// a half2 in a u32.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

// Turing has no cp.async and no m16n8k16 mma.
#define TURING (__CUDA_ARCH__ < 800)

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr float LOG2_E = 1.4426950409f;
constexpr float MAX_FLOAT = 3.4028234664e38f;

INLINE float infinity() { return __uint_as_float(0x7F800000); }

INLINE bool is_finite(float x) { return fabsf(x) <= MAX_FLOAT; }

// Programmatic dependent launch (PDL). From sm_90 on a kernel starts while the one before it still runs. Until this call it
// may write nothing, and read nothing that that kernel writes. Every thread makes the call, which then lets the next
// kernel start: so two kernels overlap, and never three. What another kernel of the step wrote is never read with `__ldg`.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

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
#if TURING
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(to_half(low)), "h"(to_half(high)));
#else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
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

INLINE u32 hadd2(u32 a, u32 b) {
    u32 sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

INLINE u32 hmul2(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

INLINE u32 hfma2(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Copies one f16 of a pair to both places. Arithmetic on halves takes this as a free modifier of its operand.
template <bool HIGH> INLINE u32 both(u32 pair) {
    u32 result;
    if (HIGH) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(result) : "r"(pair));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(result) : "r"(pair));
    return result;
}

// (a & mask) | bits, in one instruction.
INLINE u32 lop3_and_or(u32 a, u32 mask, u32 bits) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(bits));
    return result;
}

INLINE float exp2_approx(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

INLINE float rcp_approx(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// acc[16 × 8] += a[16 × 16] · b[16 × 8]. With g = lane / 4 and t = lane % 4 (the PTX manual's groupID and
// threadID_in_group), a lane's fragments are
//   a[0], a[2]: row g        a[1], a[3]: row g + 8       b0, b1: column g
//   a[0], a[1] and b0 share one pair of k indices, and a[2], a[3] and b1 another
//   acc[0], acc[1]: row g, columns 2t and 2t + 1       acc[2], acc[3]: the same of row g + 8
// Which k indices those are does not matter as long as a and b agree, so kernels give each lane consecutive ones.
INLINE void mma(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TURING
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Starts a 16-byte copy to shared memory. On Turing the copy is synchronous, so commit and wait do nothing.
INLINE void cp_async(uint4* shared, const uint4* global) {
#if TURING
    *shared = *global;
#else
    u32 address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
#endif
}

// The same under a predicate, and `offset` chunks past both pointers, which then costs no instruction.
INLINE void cp_async_if(bool wanted, uint4* shared, const uint4* global, int offset) {
#if TURING
    if (wanted) shared[offset] = global[offset];
#else
    const u32 address = u32(__cvta_generic_to_shared(shared)) + 16 * offset;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(address),
                 "l"(global + offset), "r"(u32(wanted))
                 : "memory");
#endif
}

INLINE void cp_async_commit() {
#if !TURING
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int MAX_PENDING_GROUPS> INLINE void cp_async_wait() {
#if !TURING
    asm volatile("cp.async.wait_group %0;" ::"n"(MAX_PENDING_GROUPS) : "memory");
#endif
}

// Split-k's join. Every thread of a block calls it after storing the block's part, and gets true if that was the last of
// `parts`. That block may then read them all. The count starts and ends at 0.
INLINE bool is_last_to_arrive(u32* arrivals, u32 parts) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        u32 earlier;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(arrivals), "r"(parts - 1) : "memory");
        is_last = earlier == parts - 1;
    }
    return __syncthreads_or(is_last);
}

// A load under a predicate, and not under a branch, which would keep the loads around it from being in flight together.
INLINE float4 load_or_zero(const float4* from, bool exists) {
    float4 x = {0, 0, 0, 0};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
                 : "l"(from), "r"(u32(exists))
                 : "memory");
    return x;
}

INLINE u32 load_or_zero(const u32* from, bool exists) {
    u32 x = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }" : "+r"(x) : "l"(from), "r"(u32(exists)) : "memory");
    return x;
}

INLINE float load_or_zero(const float* from, bool exists) {
    return __uint_as_float(load_or_zero(reinterpret_cast<const u32*>(from), exists));
}

// One 16-byte store, which the compiler would otherwise split to save moves.
INLINE void store_if(bool wanted, float4* into, float4 x) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(into), "f"(x.x),
                 "f"(x.y), "f"(x.z), "f"(x.w), "r"(u32(wanted))
                 : "memory");
}

// A load that is issued where it is written, and not at its use.
INLINE uint4 load_now(const uint4* from) {
    uint4 x;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from) : "memory");
    return x;
}

// One 16-byte load of `shared[offset]`, which the compiler would otherwise split into its words.
INLINE uint4 load_shared(const uint4* shared, int offset) {
    const u32 address = u32(__cvta_generic_to_shared(shared)) + 16 * offset;
    uint4 x;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(address) : "memory");
    return x;
}

// Hides where a value came from. The compiler then neither works it out again in a hot loop, nor hoists its multiples.
INLINE u32 opaque(u32 x) {
    asm volatile("" : "+r"(x));
    return x;
}

// A place in shared memory that stays in one register. Adding a stage's offset in bytes gives a pointer.
template <class T> struct SharedBase {
    u32 address;

    __device__ SharedBase(const T* pointer) : address(opaque(__cvta_generic_to_shared(pointer))) {}
    __device__ T* operator+(u32 bytes) const { return static_cast<T*>(__cvta_shared_to_generic(address + bytes)); }
};
