// LoRA, in two launches that are bound by latency in decode, and by the bytes of their rows in prefill.
//
// Rows are taken in tiles of 16, so that a prompt's rows share what is read of their adapter. The grid's third axis counts
// the distinct adapters of a tile, and a block owns the rows that have its adapter.
//
// module lora for sm_75 sm_80 sm_90
#include "matrix.cuh"
#include "step.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = 32 * WARPS;
constexpr int TILE_ROWS = 16;
constexpr int TILE_RANKS = 16;
constexpr u32 MAX_RANK = 256;
constexpr int MAX_UPDATES = 3;

struct Update {
    // From the adapter's first.
    u32 first_rank;
    u32 ranks;
    u32 first_column;
    // 0 in an entry that is not used.
    u32 columns;
    float scale;
};

struct Adapter {
    // Its rows in both tables.
    u32 first_rank;
    u32 ranks;
    Update updates[MAX_UPDATES];
};

// In f16. Rows are padded with zeros to a stride that is a multiple of eight.
struct Table {
    const u16* numbers;
    u64 stride;

    __device__ const u16* row(u32 rank) const { return numbers + rank * stride; }
};

struct Lora {
    Rows input;
    Rows output;
    Norm norm;
    Table a;
    Table b;
    const Adapter* adapters;
    const RowLease* leases;
    // Null unless the rows are the step's output rows.
    const Place* places;
    // [row][slice of K][rank]: parts of A x, before the norm's factor. After the ranks comes the slice's sum of squares.
    float* parts;
    u32 adapter_count;
    u32 rows;
    u32 slices;
    // The most that an adapter has.
    u32 ranks;

    __device__ float* part(u32 row, u32 slice) const { return parts + u64(row * slices + slice) * (ranks + 1); }
};

// The rows that a block owns. Every warp finds them for itself.
struct Members {
    u32 first_row = blockIdx.x * TILE_ROWS;
    // A bit for each row of the tile. 0 if the tile has too few adapters to need this block.
    u32 rows = 0;
    u32 adapter;

    __device__ __forceinline__ Members(const Lora& op) {
        const u32 row = first_row + threadIdx.x % 32;
        const bool exists = threadIdx.x % 32 < TILE_ROWS && row < op.rows;
        const u32 own = exists ? op.leases[op.places ? op.places[row].output_source : row].adapter : NONE;
        u32 left = __ballot_sync(ALL_LANES, own < op.adapter_count);
#pragma unroll 1
        for (u32 turn = 0; turn <= blockIdx.z; turn++) {
            adapter = __shfl_sync(ALL_LANES, own, 31 - __clz(left | 1));
            rows = left & __ballot_sync(ALL_LANES, own == adapter);
            left &= ~rows;
        }
    }

    __device__ bool has(u32 row) const { return rows >> row & 1; }
    // The step's row for one of the tile. A member stands in for one that is not.
    __device__ u32 source(u32 row) const { return first_row + (has(row) ? row : 31 - __clz(rows)); }
};

// A lane's share of one row's k-block as f16 operands: inputs 8t to 8t + 7 of each k-step.
struct Operand {
    uint4 chunks[K_STEPS];
    // What they were divided by. The norm's factor needs the whole row, and without it they might not fit in f16.
    float peak = 1;
    float squares = 0;

    // `gains` are the k-block's, from the lane's first input on.
    __device__ __forceinline__ void round(float4 (&x)[2 * K_STEPS], const float4* gains) {
        peak = 1e-20f;
#pragma unroll
        for (int i = 0; i < 2 * K_STEPS; i++) {
            const float4 gain = gains[i / 2 * 8 + i % 2];
            squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
            x[i] = {x[i].x * gain.x, x[i].y * gain.y, x[i].z * gain.z, x[i].w * gain.w};
            peak = fmaxf(fmaxf(fmaxf(peak, fabsf(x[i].x)), fmaxf(fabsf(x[i].y), fabsf(x[i].z))), fabsf(x[i].w));
        }
        peak = warp_reduce<4>(peak, Max());
        squares = warp_reduce<4>(squares, Sum());
        const float inverse = rcp_approx(peak);
        const auto pair = [&](float low, float high) { return to_halves(low * inverse, high * inverse); };
#pragma unroll
        for (int k_step = 0; k_step < K_STEPS; k_step++) {
            const float4 low = x[2 * k_step];
            const float4 high = x[2 * k_step + 1];
            chunks[k_step] = {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
        }
    }
};

// Of two rows, in one round trip.
INLINE void load_operands(Operand (&into)[2], const Rows& input, const u32 (&rows)[2], u32 first, const float4* gains) {
    if (input.is_half) {
#pragma unroll
        for (int i = 0; i < 2 * K_STEPS; i++) {
            into[i % 2].chunks[i / 2] = *reinterpret_cast<const uint4*>(input.halves(rows[i % 2]) + first + i / 2 * 32);
        }
        return;
    }
    float4 x[2][2 * K_STEPS];
#pragma unroll
    for (int i = 0; i < 4 * K_STEPS; i++) {
        x[i % 2][i / 2] = reinterpret_cast<const float4*>(input.floats(rows[i % 2]) + first)[i / 4 * 8 + i / 2 % 2];
    }
    // Keeps the compiler from putting off the second row's loads.
    __syncwarp();
    into[0].round(x[0], gains);
    into[1].round(x[1], gains);
}

// A x on tensor cores. A block takes 16 ranks over a slice of K, in which each warp has one k-block, so that all loads are
// in flight at once.
KERNEL(THREADS, 2) lora_shrink(const Lora op) {
    // After the ranks come the squares.
    __shared__ float sums[WARPS][TILE_ROWS][TILE_RANKS + 1];
    __shared__ float4 gains[THREADS];
    const u32 warp = uniform_warp();
    const u32 g = threadIdx.x % 32 / 4;
    const u32 t = threadIdx.x % 4;
    const u32 slice = blockIdx.y % op.slices;
    const u32 first_rank = blockIdx.y / op.slices * TILE_RANKS;
    const Members members(op);
    const u32 ranks = members.rows ? op.adapters[members.adapter].ranks : 0;
    if (first_rank >= ranks) return wait_for_previous_kernel();

    const u32 first_input = (slice * WARPS + warp) * K_BLOCK + 8 * t;
    uint4 weights[TILE_RANKS / 8][K_STEPS];
#pragma unroll
    for (int i = 0; i < TILE_RANKS / 8 * K_STEPS; i++) {
        const u32 rank = op.adapters[members.adapter].first_rank + min(first_rank + i / 4 * 8 + g, ranks - 1);
        const u32 input = first_input + i % 4 * 32;
        const float4 bits = load_or_zero(reinterpret_cast<const float4*>(op.a.row(rank) + input), input < op.a.stride);
        weights[i / 4][i % 4] = {__float_as_uint(bits.x), __float_as_uint(bits.y), __float_as_uint(bits.z), __float_as_uint(bits.w)};
    }
    const u32 warps = min(WARPS, op.input.padded() / K_BLOCK - slice * WARPS);
    const bool has_gains = op.norm.gains && warp < warps;
    gains[threadIdx.x] = has_gains ? reinterpret_cast<const float4*>(op.norm.gains)[slice * THREADS + threadIdx.x] : float4{1, 1, 1, 1};
    __syncwarp();
    wait_for_previous_kernel();

    if (warp < warps) {
        Operand x[2];
        load_operands(x, op.input, {members.source(g), members.source(g + 8)}, first_input, gains + 32 * warp + 2 * t);
#pragma unroll
        for (int n = 0; n < TILE_RANKS / 8; n++) {
            float acc[4] = {};
#pragma unroll
            for (int k_step = 0; k_step < K_STEPS; k_step++) {
                const uint4 upper = x[0].chunks[k_step];
                const uint4 lower = x[1].chunks[k_step];
                mma(acc, {upper.x, lower.x, upper.y, lower.y}, weights[n][k_step].x, weights[n][k_step].y);
                mma(acc, {upper.z, lower.z, upper.w, lower.w}, weights[n][k_step].z, weights[n][k_step].w);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) sums[warp][g + i / 2 * 8][8 * n + 2 * t + i % 2] = acc[i] * x[i / 2].peak;
        }
        if (t < 2) sums[warp][g + 8 * t][TILE_RANKS] = t ? x[1].squares : x[0].squares;
    }
    __syncthreads();

    const u32 row = threadIdx.x / TILE_RANKS;
    const u32 rank = threadIdx.x % TILE_RANKS;
    if (!members.has(row)) return;
    const auto total = [&](u32 column) {
        float sum = 0;
#pragma unroll
        for (u32 other = 0; other < WARPS; other++) sum += other < warps ? sums[other][row][column] : 0;
        return sum;
    };
    float* const part = op.part(members.first_row + row, slice);
    if (first_rank + rank < ranks) part[first_rank + rank] = total(rank);
    if (first_rank + rank == 0) part[op.ranks] = total(TILE_RANKS);
}

// B times that, in f32. A thread owns one column of one update, in all of the block's rows.
KERNEL(THREADS, 2) lora_expand(const Lora op) {
    __shared__ alignas(16) float shrunk[MAX_RANK][TILE_ROWS];
    const Members members(op);
    if (members.rows == 0) return wait_for_previous_kernel();
    const Adapter& adapter = op.adapters[members.adapter];
    // The updates' blocks follow each other.
    Update update = adapter.updates[0];
    u32 first_column = blockIdx.y * THREADS;
#pragma unroll
    for (int i = 1; i < MAX_UPDATES; i++) {
        if (first_column < update.columns) break;
        first_column -= (update.columns + THREADS - 1) / THREADS * THREADS;
        update = adapter.updates[i];
    }
    if (first_column >= update.columns) return wait_for_previous_kernel();

    const u32 column = first_column + threadIdx.x;
    const u16* const source = op.b.row(adapter.first_rank + update.first_rank) + min(column, update.columns - 1);
    u16 weights[TILE_RANKS];
    const auto load_weights = [&](u32 first_rank) {
#pragma unroll
        for (int i = 0; i < TILE_RANKS; i++) weights[i] = source[min(first_rank + i, update.ranks - 1) * op.b.stride];
    };
    load_weights(0);
    wait_for_previous_kernel();

    float* const output = op.output.floats(members.first_row) + update.first_column + column;
    const auto writes = [&](int row) { return column < update.columns && members.has(row); };
    float before[TILE_ROWS];
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) before[row] = load_or_zero(output + row * op.output.padded(), writes(row));
    // Whole tiles of ranks are filled in, with zeros past the last.
#pragma unroll 1
    for (u32 rank = threadIdx.x / TILE_ROWS; rank / TILE_RANKS * TILE_RANKS < update.ranks; rank += TILE_RANKS) {
        const u32 row = members.source(threadIdx.x % TILE_ROWS);
        float sum = 0;
        float squares = 0;
        // Enough for an input of 8,192.
        constexpr int BATCH = 8;
#pragma unroll 1
        for (u32 first = 0; first < op.slices; first += BATCH) {
            float2 loaded[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const float* const part = op.part(row, first + i);
                const bool exists = first + i < op.slices && rank < update.ranks;
                loaded[i] = {load_or_zero(part + update.first_rank + rank, exists), load_or_zero(part + op.ranks, exists)};
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                sum += loaded[i].x;
                squares += loaded[i].y;
            }
        }
        const float factor = op.norm.gains ? op.norm.factor(squares, op.input.width) : 1;
        shrunk[rank][threadIdx.x % TILE_ROWS] = rank < update.ranks ? sum * factor * update.scale : 0;
    }
    __syncthreads();

    float acc[TILE_ROWS] = {};
#pragma unroll 1
    for (u32 first_rank = 0;;) {
#pragma unroll
        for (int i = 0; i < TILE_RANKS * TILE_ROWS; i++) {
            acc[i % TILE_ROWS] = fmaf(from_half(weights[i / TILE_ROWS]), shrunk[first_rank + i / TILE_ROWS][i % TILE_ROWS], acc[i % TILE_ROWS]);
        }
        first_rank += TILE_RANKS;
        if (first_rank >= update.ranks) break;
        load_weights(first_rank);
    }
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) {
        if (writes(row)) output[row * op.output.padded()] = before[row] + acc[row];
    }
}
