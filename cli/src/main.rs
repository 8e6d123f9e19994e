//! The `halfbyte` binary.

fn main() -> std::process::ExitCode {
    halfbyte_cli::main(std::env::args_os().collect()).into()
}
