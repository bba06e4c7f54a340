//! What this machine has: collective libraries, drivers and GPUs, and the programs and folders of `run`.

pub mod checks;
pub mod folder;
pub mod gpus;
pub mod library;
pub mod node;
pub mod program;
