//! What the library's functions return.

/// `ncclResult_t`.
pub type Status = i32;
pub const SUCCESS: Status = 0;
pub const INVALID_USAGE: Status = 5;
/// A non-blocking communicator's work goes on in another thread.
pub const IN_PROGRESS: Status = 7;

pub fn has_failed(status: Status) -> bool {
    !matches!(status, SUCCESS | IN_PROGRESS)
}
