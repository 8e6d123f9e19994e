// Tiles of f32, 16 inputs deep.

alias Staged = vec4f;
const DEPTH = 16u;
const STAGES_F16 = false;
