//! An error as users read it.

use std::io::{self, ErrorKind};

/// The error with its causes, and what to do about a fault of the system.
pub fn message(error: &anyhow::Error) -> String {
    let of_system = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
    match of_system.and_then(|cause| advice(cause.kind())) {
        Some(advice) => format!("{error:#}. {advice}"),
        None => format!("{error:#}"),
    }
}

fn advice(kind: ErrorKind) -> Option<&'static str> {
    match kind {
        ErrorKind::NotFound | ErrorKind::NotADirectory => Some("Check the path, and that its folder exists."),
        ErrorKind::IsADirectory => Some("Name a file, not a folder."),
        ErrorKind::PermissionDenied => Some(
            "Check the permissions. Only its owner can read a capture, unless the job ran with CCLSCOPE_FILE_MODE=644.",
        ),
        ErrorKind::ReadOnlyFilesystem => Some("Choose a folder that you can write to."),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Some("Free some space, or write to another disk.")
        }
        _ => None,
    }
}
