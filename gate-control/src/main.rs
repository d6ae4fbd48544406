//! The `haltgate` command.

fn main() -> std::process::ExitCode {
    gate_control::cli::main()
}
