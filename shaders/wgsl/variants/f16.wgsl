// Tiles of f16: twice as deep in the same workgroup memory, which halves its traffic and the barriers. Sums stay f32.

alias Staged = vec4<f16>;
const DEPTH = 32u;
const STAGES_F16 = true;
