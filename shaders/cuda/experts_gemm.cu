// One projection of all experts, for batched decode and prefill. It is bound by the bytes of the experts that have rows,
// and from some dozens of rows for each by tensor cores.
//
// A thread block owns one tile of gemm.cuh: one group of experts.cu by some of its expert's outputs. An expert's K is
// short and there are many tiles, so neither blocks nor warps split K. The grid has room for the most groups that there
// can be, and the card shares out those that exist.
//
// module experts_gemm_int4_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=4
// module experts_gemm_int4_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=2
// module experts_gemm_int4_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=1
// module experts_gemm_int8_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=4
// module experts_gemm_int8_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=2
// module experts_gemm_int8_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=1
// module experts_gemm_f16 for sm_75 sm_80 sm_90: WEIGHT_BITS=16 K_BLOCK_GROUPS=0
#include "gemm.cuh"
#include "router.cuh"

struct Grouped {
    // Its matrix is the first expert's. Its output is by sorted row.
    Linear linear;
    const Group* groups;
    // The lists that gate-up gathers its input by. Null for down, whose input is sorted already.
    const u32* lists;
};

template <int ROWS> INLINE void run(const Grouped& grouped) {
    extern __shared__ uint4 shared[];
    // Gate-up comes right after the kernel that makes the groups. Down may ask for its weights before it waits.
    if (grouped.lists) wait_for_previous_kernel();
    const Group group = grouped.groups[blockIdx.y];
    if (group.rows == 0) return wait_for_previous_kernel();

    Linear op = grouped.linear;
    op.matrix.data += u64(group.expert) * op.matrix.n_tiles * op.matrix.k_blocks * WeightStages::BYTES;
    op.rows = group.rows;
    if (!grouped.lists) op.input.data = reinterpret_cast<u8*>(op.input.halves(group.first_sorted_row));
    op.output.data += u64(group.first_sorted_row) * op.output.padded() * (op.output.is_half ? 2 : 4);
    // These only spare the tile some code.
    op.bias = nullptr;
    op.residual = false;
    op.matrix.width = op.matrix.width / 16 * 16;

    const Job job = {0, blockIdx.x, 0, op.matrix.k_blocks, 0, 1};
    Tile<ROWS, 1, WARPS> tile(op, shared, job);
    tile.multiply(grouped.lists ? grouped.lists + group.first_listed : nullptr);
    tile.activate({});
    tile.store();
}

// Each is named for the most rows in a group.
KERNEL(THREADS, 2) experts_gemm_32(const Grouped grouped) { run<32>(grouped); }
KERNEL(THREADS, 1) experts_gemm_64(const Grouped grouped) { run<64>(grouped); }
