// `gemm` stages its tiles as f16: twice the K in the same workgroup memory, which halves its traffic and the barriers.
// Accumulators stay f32.

alias Staged = vec4<f16>;
const TILE_K = 32u;
const STAGES_F16 = true;
