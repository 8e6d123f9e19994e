// What DeltaNet's kernels share. In each, a thread block owns one value head, and a warp 16 of its values.
//
//   slot = [value head][value][key] of the state, then [age][channel] of the convolution's inputs, the oldest first
#pragma once
#include "activations.cuh"
#include "rows.cuh"
#include "step.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = 32 * WARPS;
constexpr u32 WARP_VALUES = 16;
constexpr u32 MAX_VALUE_DIM = WARPS * WARP_VALUES;
// The inputs that the convolution sees before the current one.
constexpr int PAST = 3;
constexpr float UNIT_EPSILON = 1e-6f;

enum Part : u32 { QUERY, KEY, VALUE };

struct DeltaNet {
    Rows qkvz;
    Rows gates;
    Rows output;
    Norm norm;
    // Each channel's four taps.
    const float4* convolution;
    const float* a_log;
    const float* dt_bias;
    float* slots;
    const RowLease* leases;
    u32 key_heads;
    u32 value_heads;
    u32 value_dim;
    // The value heads of one key head.
    u32 group;

    __device__ u32 channels() const { return 2 * key_heads * KEY_DIM + value_heads * value_dim; }
    __device__ u32 matrix_floats() const { return value_dim * KEY_DIM; }
    __device__ float* slot(u32 id) const { return slots + u64(id) * (value_heads * matrix_floats() + PAST * channels()); }
    __device__ float* matrix(u32 id, u32 head) const { return slot(id) + head * matrix_floats(); }
    __device__ float* past(u32 id) const { return matrix(id, value_heads); }
    __device__ const float* z(u32 row, u32 head) const { return qkvz.floats(row) + channels() + head * value_dim; }

    __device__ u32 first_channel(u32 part, u32 head) const {
        return part == VALUE ? 2 * key_heads * KEY_DIM + head * value_dim : (part * key_heads + head / group) * KEY_DIM;
    }
};

// A row's gates for one head, as they are loaded.
struct Gates {
    float b;
    float a;

    __device__ Gates(const DeltaNet& op, u32 row, u32 head) : b(op.gates.floats(row)[head]), a(op.gates.floats(row)[op.value_heads + head]) {}
    __device__ float beta() const { return sigmoid(b); }
};

// How fast one head forgets.
struct Decay {
    float rate;
    float bias;

    __device__ Decay(const DeltaNet& op, u32 head) : rate(LOG2_E * exp2_approx(LOG2_E * op.a_log[head])), bias(op.dt_bias[head]) {}

    // log₂ α. Nothing survives the least of them, which keeps a chunk's sum of them precise.
    __device__ float log_alpha(const Gates& gates) const {
        constexpr float LEAST = -40;
        const float x = gates.a + bias;
        const float log = -rate * (fmaxf(x, 0) + log1pf(exp2_approx(-LOG2_E * fabsf(x))));
        return log < LEAST ? LEAST : log;
    }
};

INLINE float convolve(float4 taps, float oldest, float older, float old, float current) {
    return silu(taps.x * oldest + taps.y * older + taps.z * old + taps.w * current);
}

INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// What gives a query or a key unit length.
INLINE float unit_factor(float squares) { return rsqrtf(squares + UNIT_EPSILON); }

// One channel's latest inputs. A head's queries, keys and values are counted through, and a thread has a few of them.
struct History {
    static constexpr int PER_THREAD = (2 * KEY_DIM + MAX_VALUE_DIM + THREADS - 1) / THREADS;
    // Among the head's channels.
    u32 index;
    bool exists;
    u32 channel;
    float past[PAST];

    // The thread's channel number `i`, as `slot` has it.
    __device__ __forceinline__ void load(const DeltaNet& op, u32 head, int i, u32 slot) {
        index = i * THREADS + threadIdx.x;
        exists = index < 2 * KEY_DIM + op.value_dim;
        const u32 part = min(index / KEY_DIM, u32(VALUE));
        channel = op.first_channel(part, head) + (exists ? index - part * KEY_DIM : 0);
#pragma unroll
        for (int age = 0; age < PAST; age++) past[age] = slot == NONE || !exists ? 0 : op.past(slot)[age * op.channels() + channel];
    }

    __device__ void push(float input) {
        past[0] = past[1];
        past[1] = past[2];
        past[2] = input;
    }

    // Several value heads have the same queries and keys. Only one of them saves those.
    __device__ __forceinline__ void save(const DeltaNet& op, u32 slot, bool saves_keys) const {
        if (!exists || (index < 2 * KEY_DIM && !saves_keys)) return;
#pragma unroll
        for (int age = 0; age < PAST; age++) op.past(slot)[age * op.channels() + channel] = past[age];
    }
};
