//! cclscope's command. What runs inside the job is in runtime/, and the format between the two in capture/.

mod cli;
mod export;
mod host;
mod input;
mod model;
mod output;
mod patch;

fn main() -> std::process::ExitCode {
    cli::main()
}
