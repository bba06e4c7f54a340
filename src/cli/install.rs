//! The files that the build leaves beside the binary.

use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

pub const RUNTIME: &str = "libcclscope.so";

pub fn find(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe().context("can't tell where cclscope is")?.with_file_name(name);
    ensure!(path.is_file(), "{} is missing: `cargo build --release` puts it beside cclscope", path.display());
    Ok(path)
}
