//! cclscope's command. What runs inside the job is in runtime/, and the format between the two in capture/.

mod analysis;
mod cli;
mod export;
mod host;
mod import;
mod input;
mod load;
mod model;
mod output;
mod patch;

fn main() -> std::process::ExitCode {
    cli::main()
}
