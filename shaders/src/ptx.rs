//! The CUDA kernels, embedded so that building and running need no toolkit. `cargo xtask ptx` makes `ptx/` from `cuda/`.

macro_rules! ptx {
    ($name:literal, $target:literal) => {
        concat!(include_str!(concat!("../ptx/", $name, ".sm", $target, ".ptx")), "\0")
    };
}

macro_rules! modules {
    (for_all: $($common:literal)*; tensor_core: $($tensor_core:literal)*;) => {
        /// A module's PTX, ending in NUL, for a card of this compute capability (75 for 7.5).
        pub fn ptx(module: &str, capability: u32) -> Option<&'static str> {
            match module {
                $($common => Some(ptx!($common, 75)),)*
                $($tensor_core => Some(if capability >= 80 { ptx!($tensor_core, 80) } else { ptx!($tensor_core, 75) }),)*
                _ => None,
            }
        }
    };
}

modules! {
    for_all: "pack" "rope" "rows" "sample";
    tensor_core: "attention_64" "attention_96" "attention_128" "matmul_f16"
        "matmul_int4_g32" "matmul_int4_g64" "matmul_int4_g128" "matmul_int8_g32" "matmul_int8_g64" "matmul_int8_g128";
}
