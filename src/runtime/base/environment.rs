//! The process's environment variables.

use super::library;
use cclscope_capture::control::FORWARDED_PREFIX;
use std::ffi::OsString;

/// Scripts that were written for NPKit name the capture's folder its way.
const FOLDER_VARIABLES: [&str; 3] = ["CCLSCOPE_DIR", "NPKIT_DUMP_DIR", "MSCCLPP_NPKIT_DUMP_DIR"];

fn raw_variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Some launchers give their workers the `NCCL_*` variables and no others, so `cclscope run` sets a copy of each of
/// ours with that prefix. If the library is preloaded, ours have come through too, and a missing one was removed on
/// purpose.
fn forwarded_variable(name: &str) -> Option<OsString> {
    if !name.starts_with("CCLSCOPE_") {
        return None;
    }
    raw_variable(&format!("{FORWARDED_PREFIX}{name}")).filter(|_| !library::is_preloaded())
}

/// A path need not be text.
fn path_variable(name: &str) -> Option<OsString> {
    raw_variable(name).or_else(|| forwarded_variable(name))
}

/// None if it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    path_variable(name).map(|value| value.to_string_lossy().into_owned())
}

/// None if the user has asked for no recording.
pub fn capture_folder() -> Option<OsString> {
    FOLDER_VARIABLES.into_iter().find_map(path_variable)
}
