//! Writing a file so that a failure leaves the old one whole.

use anyhow::{Context, Result};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// A file that takes the place of another when it is finished, and vanishes if it is dropped before.
pub struct Replacement {
    file: File,
    /// None for a pipe or a device, which is written to and never replaced.
    temporary: Option<TempPath>,
    path: PathBuf,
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
                temporary: None,
                path: path.to_owned(),
            });
        }
        // A link stays a link: the file that it points to is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        fs::metadata(folder)?;
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".cclscope")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?
            .into_parts();
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Replacement { file, temporary: Some(temporary), path })
    }

    pub fn finish(self) -> Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        temporary
            .persist(&self.path)
            .map_err(|failure| failure.error)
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
