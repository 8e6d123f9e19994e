// `gemm` stages its tiles as f32, 16 inputs at a time.

alias Staged = vec4f;
const TILE_K = 16u;
const STAGES_F16 = false;
