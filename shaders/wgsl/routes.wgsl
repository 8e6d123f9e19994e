// How routing reaches the experts' matmuls. A pair is a row and one of its experts, numbered `row × top_k + rank`.
//
// A list of routes is its length, and then for each route an expert, how many pairs it takes, and room for `capacity`
// pairs. There is one list for `gemv`, and one for `gemm`.

const GEMV_CAPACITY = 4u;
const GEMM_CAPACITY = 64u;
const ROUTE_HEADER = 2u;

fn route_at(list: u32, capacity: u32, index: u32) -> u32 { return list + 1 + index * (ROUTE_HEADER + capacity); }
