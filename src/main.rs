//! The `cclscope` command. All of it is in the library.

fn main() -> std::process::ExitCode {
    cclscope::run_command()
}
