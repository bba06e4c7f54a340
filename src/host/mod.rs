//! What this machine has: collective libraries, drivers and GPUs, and the programs that `run` starts.

pub mod gpus;
pub mod library;
pub mod program;
