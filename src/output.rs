//! Writing a file so that a failure leaves the old one whole.

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::{AtFlags, CWD, linkat};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;
use tempfile::TempPath;

/// A file that takes the place of another when it is finished, and vanishes if it is dropped before.
pub struct Replacement {
    file: File,
    place: Place,
    path: PathBuf,
}

enum Place {
    /// A pipe or a device, which is written to and never replaced.
    Itself,
    /// Nothing is left of it, however the process ends.
    Unnamed,
    /// On a file system that has no unnamed files, such as NFS.
    Temporary(TempPath),
}

/// No input is taken for one of these.
fn temporary() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".cclscope").suffix(".partial").permissions(Permissions::from_mode(0o666));
    builder
}

fn link_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

impl Replacement {
    pub fn new(path: &Path) -> Result<Replacement> {
        Replacement::open(path).with_context(|| format!("can't write {}", path.display()))
    }

    fn open(path: &Path) -> io::Result<Replacement> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok(Replacement {
                file: File::options().write(true).open(path)?,
                place: Place::Itself,
                path: path.to_owned(),
            });
        }
        // A link stays a link: the file that it points to is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        fs::metadata(folder)?;
        let (file, place) = match File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder) {
            Ok(file) if Path::new(&link_of(&file)).exists() => (file, Place::Unnamed),
            _ => temporary()
                .tempfile_in(folder)
                .map(|named| named.into_parts())
                .map(|(file, path)| (file, Place::Temporary(path)))?,
        };
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Replacement { file, place, path })
    }

    pub fn finish(self) -> Result<()> {
        let link = |name: &Path| Ok(linkat(CWD, link_of(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let named = match self.place {
            Place::Itself => return Ok(()),
            Place::Unnamed => {
                temporary().make_in(self.path.with_file_name(""), link).map(|named| named.into_temp_path())
            }
            Place::Temporary(path) => Ok(path),
        };
        named
            .and_then(|named| Ok(named.persist(&self.path)?))
            .with_context(|| format!("can't write {}", self.path.display()))
    }
}

/// Replaces the file with what `fill` writes, if that succeeds.
pub fn write<T>(path: &Path, fill: impl FnOnce(&mut BufWriter<Replacement>) -> io::Result<T>) -> Result<T> {
    let mut out = BufWriter::new(Replacement::new(path)?);
    let filled = fill(&mut out).and_then(|value| Ok((out.into_inner()?, value)));
    let (file, value) = filled.with_context(|| format!("can't write {}", path.display()))?;
    file.finish().map(|()| value)
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// A file that a thread of its own encodes and writes, while the next bytes are made.
pub struct Pipe {
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
    writer: Option<JoinHandle<io::Result<Replacement>>>,
}

pub enum Encoding {
    Plain,
    Gzip,
    /// It gets each buffer whole.
    Each(fn(&[u8], &mut dyn Write) -> io::Result<()>),
}

impl Pipe {
    pub fn new(mut file: Replacement, encoding: Encoding) -> Pipe {
        let ((full, filled), (emptied, empty)) = (sync_channel::<Vec<u8>>(4), channel());
        let write = move || {
            let each = |write: &mut dyn FnMut(&[u8]) -> io::Result<()>| {
                filled.iter().try_for_each(|mut buffer| {
                    write(&buffer)?;
                    buffer.clear();
                    let _ = emptied.send(buffer);
                    Ok(())
                })
            };
            match encoding {
                Encoding::Plain => each(&mut |bytes| file.write_all(bytes)).map(|()| file),
                Encoding::Each(encode) => each(&mut |bytes| encode(bytes, &mut file)).map(|()| file),
                Encoding::Gzip => {
                    let mut encoder = GzEncoder::new(file, Compression::fast());
                    each(&mut |bytes| encoder.write_all(bytes)).and_then(|()| encoder.finish())
                }
            }
        };
        Pipe { full, empty, writer: Some(std::thread::spawn(write)) }
    }

    fn join(&mut self) -> io::Result<Replacement> {
        // Hanging up ends its loop.
        self.full = sync_channel(0).0;
        self.writer
            .take()
            .and_then(|writer| writer.join().ok())
            .unwrap_or_else(|| Err(io::Error::other("its writer has stopped")))
    }

    /// Leaves `buffer` empty.
    pub fn send(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        self.full
            .send(std::mem::replace(buffer, self.empty.try_recv().unwrap_or_default()))
            .or_else(|_| self.join().map(drop))
    }

    pub fn finish(mut self) -> io::Result<Replacement> {
        self.join()
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = self.join();
    }
}
