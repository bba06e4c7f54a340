//! What a collective library is called, and which GPUs it is for.

use crate::base::library::{self, Object};
use cclscope_capture::Backend;
use std::path::Path;

/// Before NCCL 2.9, the number of a release had one digit for its minor version.
const FIRST_WITH_TWO_MINOR_DIGITS: i32 = 10_000;

#[derive(Clone)]
pub struct Description {
    /// With its version, if it tells that. A library that is linked into something else may not.
    pub name: String,
    pub path: String,
    /// As `ncclGetVersion` has it, or 0.
    pub version: i32,
    pub backend: Backend,
}

fn version_of(object: &Object) -> i32 {
    let mut version = 0;
    if let Some(function) = object.symbol(c"ncclGetVersion") {
        // SAFETY: that is its type in every release.
        unsafe { std::mem::transmute::<usize, extern "C" fn(&mut i32) -> i32>(function)(&mut version) };
    }
    version
}

fn has_in_name(path: &Path, word: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(word))
}

fn is_loaded(word: &str) -> bool {
    library::all_paths().iter().any(|path| has_in_name(path, word))
}

fn name_of(backend: Backend, version: i32) -> String {
    let family = if backend == Backend::Hip { "RCCL" } else { "NCCL" };
    let patch = version % 100;
    match version {
        ..=0 => family.to_owned(),
        1..FIRST_WITH_TWO_MINOR_DIGITS => format!("{family} {}.{}.{patch}", version / 1000, version / 100 % 10),
        _ => format!("{family} {}.{}.{patch}", version / 10_000, version / 100 % 100),
    }
}

impl Description {
    pub fn of(object: &Object) -> Description {
        let version = version_of(object);
        let is_amd = has_in_name(&object.path, "rccl") || (is_loaded("libamdhip64") && !is_loaded("libcuda.so"));
        library::clear_error();
        let backend = if is_amd { Backend::Hip } else { Backend::Cuda };
        let path = std::fs::canonicalize(&object.path).unwrap_or_else(|_| object.path.clone());
        Description { name: name_of(backend, version), path: path.to_string_lossy().into_owned(), version, backend }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_in_both_of_nccls_encodings() {
        assert_eq!(
            [0, 2804, 22703].map(|version| name_of(Backend::Cuda, version)),
            ["NCCL", "NCCL 2.8.4", "NCCL 2.27.3"]
        );
    }
}
