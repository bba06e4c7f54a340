//! The `cclscope` command. All of it is in the library.

#[global_allocator]
static ALLOCATOR: cclscope::Allocator = cclscope::Allocator;

fn main() -> std::process::ExitCode {
    cclscope::run_command()
}
