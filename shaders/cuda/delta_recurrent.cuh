// DeltaNet a token at a time, for decode. It is bound by the bytes of the state, which it asks for before the previous
// kernel has ended, keeps in registers, and writes only at the rows that name a slot. All of it is in f32.
//
// A block takes one head of one span. Eight lanes share four values, and lane l of them has keys 4l to 4l + 3 of each 32.
#pragma once
#include "delta_net.cuh"

constexpr u32 KEY_LANES = 8;
constexpr int LANE_VALUES = WARP_VALUES * KEY_LANES / 32;
// Of four keys each.
constexpr int LANE_QUADS = KEY_DIM / 4 / KEY_LANES;

struct SpanRows {
    u32 first_row;
    // 0 if the entry only pads the step.
    u32 rows;
};

struct Recurrent {
    DeltaNet op;
    const SpanRows* spans;
    // [span][key head]: the blocks that have read the convolution's past. They are 0 between launches.
    u32* arrivals;
};

// One lane's share of a head's state.
struct LaneState {
    float4 numbers[LANE_VALUES][LANE_QUADS] = {};

    static __device__ u32 first_value() { return threadIdx.x / KEY_LANES * LANE_VALUES; }

    static __device__ float4& in_slot(float* matrix, int value, int quad) {
        return reinterpret_cast<float4*>(matrix + first_value() * KEY_DIM)[value * KEY_DIM / 4 + quad * KEY_LANES + threadIdx.x % KEY_LANES];
    }

    __device__ __forceinline__ void load(float* matrix) {
#pragma unroll
        for (int i = 0; i < LANE_VALUES * LANE_QUADS; i++) numbers[i / LANE_QUADS][i % LANE_QUADS] = in_slot(matrix, i / LANE_QUADS, i % LANE_QUADS);
    }

    __device__ __forceinline__ void save(float* matrix) const {
#pragma unroll
        for (int i = 0; i < LANE_VALUES * LANE_QUADS; i++) in_slot(matrix, i / LANE_QUADS, i % LANE_QUADS) = numbers[i / LANE_QUADS][i % LANE_QUADS];
    }

    // Each value's product with a query or a key, of whatever length. Returns what gives that unit length.
    __device__ __forceinline__ float read(float (&products)[LANE_VALUES], const float4* lane_quads) const {
        float squares = 0;
#pragma unroll
        for (int quad = 0; quad < LANE_QUADS; quad++) {
            const float4 x = lane_quads[quad * KEY_LANES];
            squares += dot(x, x);
#pragma unroll
            for (int value = 0; value < LANE_VALUES; value++) products[value] = dot(numbers[value][quad], x) + (quad ? products[value] : 0);
        }
#pragma unroll
        for (int value = 0; value < LANE_VALUES; value++) products[value] = warp_reduce<KEY_LANES>(products[value], Sum());
        return unit_factor(warp_reduce<KEY_LANES>(squares, Sum()));
    }

    // Takes in a token's convolved queries, keys and values. Returns the result for value l % 4 of the lane's.
    __device__ __forceinline__ float advance(const float* token, float alpha, float beta) {
        const float4* const queries = reinterpret_cast<const float4*>(token) + threadIdx.x % KEY_LANES;
        const float4* const keys = queries + KEY_DIM / 4;
        float products[LANE_VALUES];
        const float key_factor = read(products, keys);
#pragma unroll
        for (int value = 0; value < LANE_VALUES; value++) {
            const float delta = beta * (token[2 * KEY_DIM + first_value() + value] - alpha * key_factor * products[value]) * key_factor;
#pragma unroll
            for (int quad = 0; quad < LANE_QUADS; quad++) {
                const float4 key = keys[quad * KEY_LANES];
                float4& s = numbers[value][quad];
                s = {alpha * s.x + key.x * delta, alpha * s.y + key.y * delta, alpha * s.z + key.z * delta, alpha * s.w + key.w * delta};
            }
        }
        const float query_factor = read(products, queries) * rsqrtf(KEY_DIM);
        float result = products[0];
#pragma unroll
        for (int value = 1; value < LANE_VALUES; value++) result = threadIdx.x % LANE_VALUES == value ? products[value] : result;
        return result * query_factor;
    }
};

// What a thread loads for one row.
struct RowInputs {
    float channels[History::PER_THREAD];
    Gates gates;
    float z;
    u32 write_slot;

    __device__ __forceinline__ RowInputs(const DeltaNet& op, u32 row, u32 head, const History (&histories)[History::PER_THREAD], u32 value)
        : gates(op, row, head), z(op.z(row, head)[value]), write_slot(op.leases[row].write_slot) {
#pragma unroll
        for (int i = 0; i < History::PER_THREAD; i++) channels[i] = op.qkvz.floats(row)[histories[i].channel];
    }
};

KERNEL(THREADS, 2) delta_recurrent(const Recurrent recurrent) {
    __shared__ alignas(16) float token[2 * KEY_DIM + MAX_VALUE_DIM];
    __shared__ float warp_squares[WARPS];
    // Each thread reads only its own. Registers have no room for them.
    __shared__ float4 taps[History::PER_THREAD * THREADS];
    const DeltaNet& op = recurrent.op;
    const u32 head = blockIdx.x;
    const SpanRows span = recurrent.spans[blockIdx.y];
    if (span.rows == 0) return wait_for_previous_kernel();

    const bool has_values = uniform_warp() * WARP_VALUES < op.value_dim;
    const u32 value = has_values ? LaneState::first_value() + threadIdx.x % LANE_VALUES : 0;
    const u32 read_slot = op.leases[span.first_row].read_slot;
    LaneState state;
    if (has_values && read_slot != NONE) state.load(op.matrix(read_slot, head));
    History histories[History::PER_THREAD];
#pragma unroll
    for (int i = 0; i < History::PER_THREAD; i++) {
        histories[i].load(op, head, i, read_slot);
        taps[histories[i].index] = op.convolution[histories[i].channel];
    }
    const Decay decay(op, head);
    const float gain = op.norm.gains[value];
    wait_for_previous_kernel();

    u32 row = span.first_row;
    RowInputs inputs(op, row, head, histories, value);
    // A slot may be written in place, so the past queries and keys are left to the last of the blocks that read them.
    const bool saves_keys = op.group == 1 || is_last_to_arrive(recurrent.arrivals + blockIdx.y * op.key_heads + head / op.group, op.group);
#pragma unroll 1
    for (;;) {
#pragma unroll
        for (int i = 0; i < History::PER_THREAD; i++) {
            History& history = histories[i];
            const float x = convolve(taps[history.index], history.past[0], history.past[1], history.past[2], inputs.channels[i]);
            if (history.exists) token[history.index] = x;
            history.push(inputs.channels[i]);
            if (inputs.write_slot != NONE) history.save(op, inputs.write_slot, saves_keys);
        }
        __syncthreads();
        const float result = has_values ? state.advance(token, exp2_approx(decay.log_alpha(inputs.gates)), inputs.gates.beta()) : 0;
        const bool owns_result = has_values && threadIdx.x % KEY_LANES < LANE_VALUES;
        const float squares = warp_reduce(owns_result ? result * result : 0, Sum());
        if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
        if (has_values && inputs.write_slot != NONE) state.save(op.matrix(inputs.write_slot, head));
        __syncthreads();
        const float factor = op.norm.factor(warp_reduce<WARPS>(warp_squares[threadIdx.x % WARPS], Sum()), op.value_dim);
        if (owns_result) op.output.store(row, head * op.value_dim + value, result * factor * gain * silu(inputs.z));
        if (++row == span.first_row + span.rows) return;
        inputs = RowInputs(op, row, head, histories, value);
    }
}
