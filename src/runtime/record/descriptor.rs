//! Keeps the capture's file descriptor apart from the job's.
//!
//! A job may close descriptors that it never opened, and the next file that it opens then gets the same number. Where
//! the kernel allows it, the writer's thread has a descriptor table of its own, which the job can't reach. Elsewhere
//! the descriptor has a high number, and is checked before each use.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// The kernel hands out the lowest free number, so few jobs come as far as this one.
const HIGH_NUMBER: u64 = 1000;
/// Numbers that are left between ours and the process's limit.
const SPARE_NUMBERS: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum DescriptorTable {
    /// The thread's own. It has no stderr.
    Private,
    /// The job's.
    Shared,
}

fn high_number() -> i32 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid rlimit.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur.saturating_sub(SPARE_NUMBERS).min(HIGH_NUMBER) as i32
}

impl DescriptorTable {
    /// Gives the calling thread an empty table, which holds none of the job's pipes or locks open. Linux before 5.9
    /// and some sandboxes refuse that.
    pub fn leave_the_jobs() -> DescriptorTable {
        // SAFETY: the call makes the new table before it closes anything, so no other thread is affected.
        if unsafe { libc::syscall(libc::SYS_close_range, 0u32, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } != 0 {
            return DescriptorTable::Shared;
        }
        // Preloaded file systems and tracers know descriptors by number alone, and would take a low one for the
        // job's. So the low numbers are filled, with raw calls that such libraries don't see.
        // SAFETY: the path is a C string, and the table is this thread's alone.
        unsafe {
            let filler = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, c"/".as_ptr(), libc::O_PATH);
            for _ in 1..high_number() {
                libc::syscall(libc::SYS_dup, filler);
            }
        }
        DescriptorTable::Private
    }
}

#[derive(Clone, Copy, PartialEq)]
struct FileId {
    device: u64,
    inode: u64,
}

fn identity(metadata: &Metadata) -> FileId {
    FileId { device: metadata.dev(), inode: metadata.ino() }
}

/// A file that is appended to, and closed, only while its descriptor is still ours.
pub struct GuardedFile {
    file: ManuallyDrop<File>,
    /// None in a private table, where it needs no check.
    identity: Option<FileId>,
}

impl GuardedFile {
    pub fn create(path: &Path, mode: u32, table: DescriptorTable) -> io::Result<GuardedFile> {
        let file = ManuallyDrop::new(File::options().append(true).create_new(true).mode(0o600).open(path)?);
        let guarded = match table {
            DescriptorTable::Private => GuardedFile { file, identity: None },
            // By the path, since the job may have taken the descriptor already.
            DescriptorTable::Shared => {
                GuardedFile { file, identity: Some(identity(&path.metadata()?)) }.with_high_number()
            }
        };
        if guarded.is_ours() {
            // Whatever the umask. Some file systems have no modes.
            let _ = guarded.file.set_permissions(Permissions::from_mode(mode));
        }
        Ok(guarded)
    }

    fn with_high_number(self) -> GuardedFile {
        if !self.is_ours() {
            return self;
        }
        // SAFETY: the call takes any number, and nobody else owns the descriptor that it returns.
        unsafe {
            match libc::fcntl(self.file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, high_number()) {
                ..0 => self,
                high => GuardedFile { file: ManuallyDrop::new(File::from_raw_fd(high)), identity: self.identity },
            }
        }
    }

    fn is_ours(&self) -> bool {
        self.identity.is_none_or(|ours| self.file.metadata().is_ok_and(|found| identity(&found) == ours))
    }

    /// Fails with `EBADF` if the job has closed the descriptor, or has put another file in its place.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !self.is_ours() {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        self.file.write_all(bytes)
    }
}

impl Drop for GuardedFile {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: the descriptor is ours, and is not used again. Dropping the `File` would abort the job in a
            // debug build if the job had closed the descriptor since the check.
            unsafe { libc::close(self.file.as_raw_fd()) };
        }
    }
}
