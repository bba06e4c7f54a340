//! Writing a file so that a failure leaves the old one whole.

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, linkat};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// A file that takes the place of another when it is finished, and vanishes if it is dropped before.
pub struct Replacement {
    file: File,
    place: Place,
    path: PathBuf,
    /// The path as the user gave it, for messages.
    name: PathBuf,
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
        let name = path.to_owned();
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok(Replacement {
                file: File::options().write(true).open(path)?,
                place: Place::Itself,
                path: path.to_owned(),
                name,
            });
        }
        // A link stays a link: the file that it points to is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        fs::metadata(folder)?;
        let (file, place) = match File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder) {
            Ok(file) if Path::new(&link_of(&file)).exists() => (file, Place::Unnamed),
            _ => {
                let (file, temporary_path) = temporary().tempfile_in(folder)?.into_parts();
                (file, Place::Temporary(temporary_path))
            }
        };
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Replacement { file, place, path, name })
    }

    pub fn name(&self) -> &Path {
        &self.name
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
    let failure = || format!("can't write {}", path.display());
    let value = fill(&mut out).with_context(failure)?;
    out.into_inner().map_err(io::Error::from).with_context(failure)?.finish()?;
    Ok(value)
}

pub fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("can't make {}", path.display()))
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
