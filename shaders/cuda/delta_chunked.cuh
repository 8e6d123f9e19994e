// DeltaNet for prefill, by the chunkwise delta rule on tensor cores. In a chunk of up to 32 rows that starts from the state
// S, let γᵢ be the product of α up to row i, and Dᵢⱼ = γᵢ / γⱼ for j ≤ i. Then
//
//   T = (I + diag(β) (D ∘ K Kᵀ below its diagonal))⁻¹ diag(β)        P = D ∘ Q Kᵀ
//   Δ = T (V − diag(γ) K S)        O = diag(γ) Q S + P Δ        S ← γ_last S + Kᵀ diag(γ_last / γ) Δ
//
// The first line needs no state, so `delta_prepare` does it for all chunks at once, after the convolution. It is bound
// by the bytes of its rows. `delta_scan` does the second, chunk after chunk, and is bound by reading shared memory. It
// works on the transposes, so that a warp keeps its 16 values' state in f32 accumulators, and each product's result is
// the next one's A operand. Operands are f16.
#pragma once
#include "attention_instructions.cuh"
#include "delta_net.cuh"

constexpr int CHUNK_ROWS = 32;
constexpr int WARP_ROWS = CHUNK_ROWS / WARPS;

// The host ends a chunk at each row that writes a slot.
struct Chunk {
    u32 first_row;
    u32 rows;
};

// All that the scan needs of one row and value head.
struct alignas(16) Prepared {
    u16 query[KEY_DIM];
    u16 key[KEY_DIM];
    u16 value[MAX_VALUE_DIM];
    // Its rows of T and of P.
    u16 inverse[CHUNK_ROWS];
    u16 scores[CHUNK_ROWS];
    // γ, and γ_last / γ.
    float4 decays;

    static constexpr u32 KEYS_AT = 2 * KEY_DIM;
    static constexpr u32 VALUES_AT = 4 * KEY_DIM;
    static constexpr u32 INVERSE_AT = VALUES_AT + 2 * MAX_VALUE_DIM;
    static constexpr u32 SCORES_AT = INVERSE_AT + 2 * CHUNK_ROWS;
};

constexpr u32 PREPARED_VECTORS = sizeof(Prepared) / 16;
static_assert(PREPARED_VECTORS % 2 == 1, "an odd stride keeps ldmatrix from bank conflicts");

struct Chunked {
    DeltaNet op;
    const Chunk* chunks;
    // Each span's first chunk, and then the number of chunks.
    const u32* first_chunks;
    // [value head][row].
    Prepared* prepared;
    u32 rows;
    u32 unused;

    __device__ uint4* vectors(u32 head, Chunk chunk) const { return reinterpret_cast<uint4*>(prepared + head * rows + chunk.first_row); }
};

// Names squares of 16 rows by 16 numbers in a chunk's prepared rows. `ldmatrix` gives the upper left quarter first, then
// the upper right, the lower left and the lower right.
struct Squares {
    u32 lane_address;

    __device__ Squares(const Prepared* rows, u32 lane = threadIdx.x % 32)
        : lane_address(address_in_shared(rows + lane % 8 + lane / 16 * 8) + lane / 8 % 2 * 16) {}

    template <bool TRANSPOSED> __device__ __forceinline__ void load(u32 (&into)[4], u32 field_at, u32 down, u32 across) const {
        load_fragments<TRANSPOSED>(into, lane_address + field_at + down * 16 * sizeof(Prepared) + across * 32);
    }

    // Adds `a` times a square's transpose to two neighbouring accumulators.
    __device__ __forceinline__ void multiply(float (*acc)[4], const u32 (&a)[4], u32 field_at, u32 down, u32 across) const {
        u32 b[4];
        load<false>(b, field_at, down, across);
        mma(acc[0], a, b[0], b[1]);
        mma(acc[1], a, b[2], b[3]);
    }
};

// A warp convolves one part of its rows, four channels to a lane. Rows past the chunk's end repeat its last input.
INLINE void convolve_rows(float4 (&into)[WARP_ROWS], const DeltaNet& op, u32 head, u32 part, Chunk chunk, RowLease lease) {
    const u32 first = threadIdx.x / 32 * WARP_ROWS;
    const u32 column = threadIdx.x % 32 * 4;
    const bool exists = column < (part == VALUE ? op.value_dim : KEY_DIM);
    const u32 channel = op.first_channel(part, head) + (exists ? column : 0);
    float4 x[PAST + WARP_ROWS];
#pragma unroll
    for (int i = 0; i < PAST + WARP_ROWS; i++) {
        const int row = int(chunk.first_row) + min(int(first) + i - PAST, int(chunk.rows) - 1);
        const int in_span = row - int(lease.first_row);
        const float* source = in_span >= 0 ? op.qkvz.floats(row) : op.past(lease.read_slot) + (PAST + in_span) * op.channels();
        x[i] = load_or_zero(reinterpret_cast<const float4*>(source + channel), exists && (in_span >= 0 || lease.read_slot != NONE));
    }
    const float4* const taps = op.convolution + channel;
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
        const float4 y = {convolve(taps[0], x[i].x, x[i + 1].x, x[i + 2].x, x[i + 3].x), convolve(taps[1], x[i].y, x[i + 1].y, x[i + 2].y, x[i + 3].y),
                          convolve(taps[2], x[i].z, x[i + 1].z, x[i + 2].z, x[i + 3].z), convolve(taps[3], x[i].w, x[i + 1].w, x[i + 2].w, x[i + 3].w)};
        const float factor = part == VALUE ? 1 : unit_factor(warp_reduce(dot(y, y), Sum()));
        into[i] = {y.x * factor, y.y * factor, y.z * factor, y.w * factor};
    }
}

// One chunk of one head, in shared memory.
struct Preparation {
    Prepared rows[CHUNK_ROWS];
    // What T is the inverse of, below its diagonal. Padding keeps a fragment's rows in different banks.
    alignas(16) float lower[CHUNK_ROWS][CHUNK_ROWS + 4];
    float log_gammas[CHUNK_ROWS];
    float betas[CHUNK_ROWS];
    // P's diagonal, from queries and keys that are not yet rounded. It is all of the result of a head that forgets fast, so
    // where it nearly cancels, the norm would magnify their rounding.
    float own_scores[CHUNK_ROWS];

    __device__ __forceinline__ void convolve(const DeltaNet& op, u32 head, Chunk chunk, RowLease lease) {
        const u32 lane = threadIdx.x % 32;
        float4 previous[WARP_ROWS] = {};
#pragma unroll 1
        for (u32 part = QUERY; part <= VALUE; part++) {
            float4 x[WARP_ROWS];
            convolve_rows(x, op, head, part, chunk, lease);
#pragma unroll
            for (int i = 0; i < WARP_ROWS; i++) {
                const u32 row = threadIdx.x / 32 * WARP_ROWS + i;
                uint2* const into = reinterpret_cast<uint2*>(rows + row) + part * KEY_DIM / 4 + lane;
                if (4 * lane < KEY_DIM || part == VALUE) *into = {to_halves(x[i].x, x[i].y), to_halves(x[i].z, x[i].w)};
                const float score = part == KEY ? warp_reduce(dot(previous[i], x[i]), Sum()) : 0;
                if (part == KEY && lane == 0) own_scores[row] = score;
                previous[i] = x[i];
            }
        }
    }

    // One warp does this, with a lane for each row.
    __device__ __forceinline__ void gate(const DeltaNet& op, u32 head, Chunk chunk) {
        const u32 row = threadIdx.x;
        const Gates gates(op, chunk.first_row + min(row, chunk.rows - 1), head);
        float log_gamma = row < chunk.rows ? Decay(op, head).log_alpha(gates) : 0;
#pragma unroll
        for (int distance = 1; distance < CHUNK_ROWS; distance *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, log_gamma, distance);
            log_gamma += row >= distance ? earlier : 0;
        }
        const float last = __shfl_sync(ALL_LANES, log_gamma, chunk.rows - 1);
        log_gammas[row] = log_gamma;
        betas[row] = gates.beta();
        rows[row].decays = {exp2_approx(log_gamma), exp2_approx(last - log_gamma), 0, 0};
    }

    // Four warps each make a square of P, and four one of `lower`.
    __device__ __forceinline__ void score() {
        const u32 warp = uniform_warp();
        const bool is_keys = warp >= 4;
        const u32 down = warp / 2 % 2;
        const u32 across = warp % 2;
        const Squares squares(rows);
        float acc[2][4] = {};
#pragma unroll
        for (int k_step = 0; k_step < KEY_DIM / 16; k_step++) {
            u32 x[4];
            squares.load<false>(x, is_keys * Prepared::KEYS_AT, down, k_step);
            squares.multiply(acc, {x[0], x[2], x[1], x[3]}, Prepared::KEYS_AT, across, k_step);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 row = 16 * down + i % 2 * 8 + threadIdx.x % 32 / 4;
            const u32 column = 16 * across + i / 2 * 8 + threadIdx.x % 4 * 2;
            const auto decayed = [&](int j) {
                if (column + j == row) return own_scores[row];
                return column + j < row ? acc[i / 2][i % 2 * 2 + j] * exp2_approx(log_gammas[row] - log_gammas[column + j]) : 0;
            };
            const float2 pair = {decayed(0), decayed(1)};
            if (is_keys) *reinterpret_cast<float2*>(lower[row] + column) = {betas[row] * pair.x, betas[row] * pair.y};
            else *reinterpret_cast<u32*>(rows[row].scores + column) = to_halves(pair.x, pair.y);
        }
    }

    // Forward substitution, by one warp with a lane for each column of T.
    __device__ __forceinline__ void invert() {
        const u32 column = threadIdx.x;
        const float beta = betas[column];
        float inverse[CHUNK_ROWS];
#pragma unroll
        for (int row = 0; row < CHUNK_ROWS; row++) {
            inverse[row] = row == column ? beta : 0;
#pragma unroll
            for (int j = 0; j < row; j++) inverse[row] -= lower[row][j] * inverse[j];
            rows[row].inverse[column] = to_half(inverse[row]);
        }
    }
};

// A block takes one head of one chunk.
KERNEL(THREADS, 2) delta_prepare(const Chunked chunked) {
    __shared__ Preparation own;
    const DeltaNet& op = chunked.op;
    const u32 head = blockIdx.x;
    const Chunk chunk = chunked.chunks[blockIdx.y];
    const RowLease lease = op.leases[chunk.first_row];
    const bool is_first_warp = uniform_warp() == 0;
    wait_for_previous_kernel();
    if (is_first_warp) own.gate(op, head, chunk);
    own.convolve(op, head, chunk, lease);
    __syncthreads();
    own.score();
    __syncthreads();
    if (is_first_warp) own.invert();
    __syncthreads();
    uint4* const into = chunked.vectors(head, chunk);
#pragma unroll 2
    for (u32 i = threadIdx.x; i < chunk.rows * PREPARED_VECTORS; i += THREADS) into[i] = reinterpret_cast<const uint4*>(own.rows)[i];
}

// `lower/delta_net.rs` has the size.
struct Scan {
    // Turing's copies are synchronous, so a second would not help it.
    static constexpr int STAGES = TURING ? 1 : 2;
    Prepared stages[STAGES][CHUNK_ROWS];
    // O, on its way to the norm. Padding puts a fragment's numbers in 32 banks.
    float results[CHUNK_ROWS][MAX_VALUE_DIM + 4];

    // Rows past the chunk's end become zeros, which change nothing.
    __device__ __forceinline__ void fetch(u32 stage, const uint4* source, u32 rows) {
        uint4* const into = reinterpret_cast<uint4*>(stages[stage]);
#pragma unroll
        for (u32 first = 0; first < CHUNK_ROWS * PREPARED_VECTORS; first += THREADS) {
            const u32 i = first + threadIdx.x;
            const bool is_live = i < rows * PREPARED_VECTORS;
            if (i >= CHUNK_ROWS * PREPARED_VECTORS) break;
#if TURING
            into[i] = is_live ? source[i] : uint4{};
#else
            cp_async_or_zero(address_in_shared(into + i), source + (is_live ? i : 0), is_live);
#endif
        }
        cp_async_commit();
    }
};

// Two neighbouring accumulators, as the A operand of the next product.
INLINE void to_operand(u32 (&a)[4], const float (*acc)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = to_halves(acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]);
}

// A warp's values by a chunk's rows.
typedef float ByRow[CHUNK_ROWS / 8][4];

// Adds `x` times the transpose of T or P, whose upper right square is zeros.
INLINE void multiply_triangle(ByRow& acc, const ByRow& x, const Squares& squares, u32 field_at) {
#pragma unroll
    for (int across = 0; across < CHUNK_ROWS / 16; across++) {
        u32 a[4];
        to_operand(a, x + 2 * across);
#pragma unroll
        for (int down = across; down < CHUNK_ROWS / 16; down++) squares.multiply(acc + 2 * down, a, field_at, down, across);
    }
}

// A warp's values by all keys.
struct WarpState {
    float acc[KEY_DIM / 8][4] = {};

    static __device__ float2& in_slot(float* matrix, int i) {
        const u32 value = threadIdx.x / 32 * WARP_VALUES + threadIdx.x % 32 / 4;
        return reinterpret_cast<float2*>(matrix + value * KEY_DIM)[i % 2 * 8 * KEY_DIM / 2 + i / 2 * 4 + threadIdx.x % 4];
    }

    __device__ __forceinline__ void load(float* matrix) {
#pragma unroll
        for (int i = 0; i < KEY_DIM / 4; i++) {
            const float2 pair = in_slot(matrix, i);
            acc[i / 2][i % 2 * 2] = pair.x;
            acc[i / 2][i % 2 * 2 + 1] = pair.y;
        }
    }

    __device__ __forceinline__ void save(float* matrix) const {
#pragma unroll
        for (int i = 0; i < KEY_DIM / 4; i++) in_slot(matrix, i) = {acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]};
    }

    // Takes in a chunk of `count` rows, and gives their results.
    __device__ __forceinline__ void advance(ByRow& results, const Prepared* rows, u32 count) {
        const Squares squares(rows);
        // Of the row that number `i` of a `ByRow` is in.
        const auto decays = [&](int i) { return rows[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2].decays; };
        ByRow errors = {};
#pragma unroll
        for (int k_step = 0; k_step < KEY_DIM / 16; k_step++) {
            u32 a[4];
            to_operand(a, acc + 2 * k_step);
#pragma unroll
            for (int down = 0; down < CHUNK_ROWS / 16; down++) {
                squares.multiply(errors + 2 * down, a, Prepared::KEYS_AT, down, k_step);
                squares.multiply(results + 2 * down, a, 0, down, k_step);
            }
        }
#pragma unroll
        for (int down = 0; down < CHUNK_ROWS / 16; down++) {
            u32 values[4];
            squares.load<true>(values, Prepared::VALUES_AT, down, threadIdx.x / 32);
#pragma unroll
            for (int i = 8 * down; i < 8 * down + 8; i++) {
                errors[i / 4][i % 4] = from_half(values[i % 8 / 2] >> (i % 2 * 16)) - decays(i).x * errors[i / 4][i % 4];
                results[i / 4][i % 4] *= decays(i).x;
            }
        }

        ByRow deltas = {};
        multiply_triangle(deltas, errors, squares, Prepared::INVERSE_AT);
        multiply_triangle(results, deltas, squares, Prepared::SCORES_AT);
        const float last_gamma = rows[count - 1].decays.x;
#pragma unroll
        for (int i = 0; i < KEY_DIM / 2; i++) acc[i / 4][i % 4] *= last_gamma;
#pragma unroll
        for (int i = 0; i < CHUNK_ROWS / 2; i++) deltas[i / 4][i % 4] *= decays(i).y;
#pragma unroll
        for (int down = 0; down < CHUNK_ROWS / 16; down++) {
            u32 a[4];
            to_operand(a, deltas + 2 * down);
#pragma unroll
            for (int across = 0; across < KEY_DIM / 16; across++) {
                u32 keys[4];
                squares.load<true>(keys, Prepared::KEYS_AT, down, across);
                mma(acc[2 * across], a, keys[0], keys[2]);
                mma(acc[2 * across + 1], a, keys[1], keys[3]);
            }
        }
    }
};

// The gated norm of one row's results, by a warp with four values to a lane. `gains` are zeros in a lane that has none.
INLINE void store_row(const DeltaNet& op, u32 row, u32 head, const float* results, float4 gains, float4 z) {
    const u32 value = threadIdx.x % 32 * 4;
    const bool exists = value < op.value_dim;
    const float4 x = exists ? *reinterpret_cast<const float4*>(results + value) : float4{};
    const float factor = op.norm.factor(warp_reduce(dot(x, x), Sum()), op.value_dim);
    const float4 y = {x.x * factor * gains.x * silu(z.x), x.y * factor * gains.y * silu(z.y),
                      x.z * factor * gains.z * silu(z.z), x.w * factor * gains.w * silu(z.w)};
    if (!exists) return;
    const u32 column = head * op.value_dim + value;
    if (op.output.is_half) *reinterpret_cast<uint2*>(op.output.halves(row) + column) = {to_halves(y.x, y.y), to_halves(y.z, y.w)};
    else *reinterpret_cast<float4*>(op.output.floats(row) + column) = y;
}

// A block takes one head of one span. All convolutions are over by now, so it can save their inputs in place.
KERNEL(THREADS, 1) delta_scan(const Chunked chunked) {
    extern __shared__ uint4 shared[];
    Scan& own = *reinterpret_cast<Scan*>(shared);
    const DeltaNet& op = chunked.op;
    const u32 head = blockIdx.x;
    const u32 warp = uniform_warp();
    const u32 lane = threadIdx.x % 32;
    const bool has_values = warp * WARP_VALUES < op.value_dim;
    const bool saves_keys = head % op.group == 0;
    u32 index = chunked.first_chunks[blockIdx.y];
    const u32 last = chunked.first_chunks[blockIdx.y + 1] - 1;
    Chunk chunk = chunked.chunks[index];
    Chunk next = chunked.chunks[min(index + 1, last)];

    const u32 read_slot = op.leases[chunk.first_row].read_slot;
    WarpState state;
    if (has_values && read_slot != NONE) state.load(op.matrix(read_slot, head));
    History histories[History::PER_THREAD];
#pragma unroll
    for (int i = 0; i < History::PER_THREAD; i++) {
        // Another block may be writing the past queries and keys.
        histories[i].load(op, head, i, saves_keys || i * THREADS + threadIdx.x >= 2 * KEY_DIM ? read_slot : NONE);
    }
    // The first row that the histories have not taken in.
    u32 unseen = chunk.first_row;
    const bool has_columns = 4 * lane < op.value_dim;
    const float4 gains = load_or_zero(reinterpret_cast<const float4*>(op.norm.gains) + lane, has_columns);
    wait_for_previous_kernel();

    own.fetch(0, chunked.vectors(head, chunk), chunk.rows);
#pragma unroll 1
    for (u32 stage = 0; index <= last; index++, stage ^= Scan::STAGES - 1) {
        const u32 end_row = chunk.first_row + chunk.rows;
        const u32 first_row = chunk.first_row + warp * WARP_ROWS;
        const u32 write_slot = op.leases[end_row - 1].write_slot;
        float4 z[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            z[i] = load_or_zero(reinterpret_cast<const float4*>(op.z(first_row + i, head)) + lane, has_columns && first_row + i < end_row);
        }
        cp_async_wait<0>();
        __syncthreads();
        const u32 rows = chunk.rows;
        chunk = next;
        if (Scan::STAGES == 2 && index < last) own.fetch(stage ^ 1, chunked.vectors(head, chunk), chunk.rows);
        next = chunked.chunks[min(index + 2, last)];
        if (has_values) {
            ByRow results = {};
            state.advance(results, own.stages[stage], rows);
#pragma unroll
            for (int i = 0; i < CHUNK_ROWS / 2; i++) {
                own.results[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * WARP_VALUES + i % 4 / 2 * 8 + lane / 4] = results[i / 4][i % 4] * rsqrtf(KEY_DIM);
            }
        }
        __syncthreads();
        if (Scan::STAGES == 1 && index < last) own.fetch(0, chunked.vectors(head, chunk), chunk.rows);
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            if (first_row + i < end_row) store_row(op, first_row + i, head, own.results[warp * WARP_ROWS + i], gains, z[i]);
        }

        if (write_slot != NONE) {
            if (has_values) state.save(op.matrix(write_slot, head));
#pragma unroll
            for (History& history : histories) {
#pragma unroll 1
                for (u32 row = end_row - min(end_row - unseen, PAST); row < end_row; row++) history.push(op.qkvz.floats(row)[history.channel]);
                history.save(op, write_slot, saves_keys);
            }
            unseen = end_row;
        }
    }
}
