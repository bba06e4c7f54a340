//! Notices the files that this host's processes make in a folder, also those that are gone again afterwards.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// An inotify queue. The kernel keeps its first few thousand events, so nobody needs to read it meanwhile.
pub struct Creations(File);

impl Creations {
    pub fn watch(folder: &Path) -> Option<Creations> {
        let path = CString::new(folder.as_os_str().as_bytes()).ok()?;
        // SAFETY: the path is a C string, and nobody else owns the new descriptor.
        unsafe {
            let descriptor = libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC);
            let queue = (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?;
            let watched = libc::inotify_add_watch(queue.as_raw_fd(), path.as_ptr(), libc::IN_CREATE);
            (watched >= 0).then_some(Creations(queue))
        }
    }

    /// Whether a file was made that has this text in its name.
    pub fn include(mut self, text: &str) -> bool {
        // Each read returns whole events, and each event ends with its file's name.
        let mut events = [0; 16 << 10];
        while let Ok(size @ 1..) = self.0.read(&mut events) {
            if memchr::memmem::find(&events[..size], text.as_bytes()).is_some() {
                return true;
            }
        }
        false
    }
}
