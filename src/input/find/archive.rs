//! Unpacks tar and zip archives. Only plain files and folders are made, so no member can lead out of the scratch folder.

use crate::input::compression::{self, Use, too_much_growth};
use crate::input::format::Candidate;
use anyhow::{Result, ensure};
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

/// A capture of 100,000 ranks has some hundred thousand files.
const MOST_MEMBERS: u64 = 2_000_000;
/// Where a tar archive says `ustar`.
const TAR_MAGIC: Range<usize> = 257..262;
const ZIP_START: &[u8] = b"PK\x03\x04";
const BLOCK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum ArchiveFormat {
    Tar,
    Zip,
}

impl ArchiveFormat {
    pub fn of(file: &Candidate) -> Result<Option<ArchiveFormat>> {
        let start = file.start()?;
        if start.get(TAR_MAGIC) == Some(b"ustar") {
            return Ok(Some(ArchiveFormat::Tar));
        }
        Ok(start.starts_with(ZIP_START).then_some(ArchiveFormat::Zip))
    }
}

/// What may still come out of one of the user's archives, and out of all the archives inside it.
pub struct Allowance {
    bytes: AtomicU64,
    members: AtomicU64,
}

impl Allowance {
    pub fn for_archive(size: u64) -> Allowance {
        Allowance { bytes: Use::Kept.most_bytes_from(size).into(), members: MOST_MEMBERS.into() }
    }

    pub fn take_bytes(&self, count: u64) -> io::Result<()> {
        if take(&self.bytes, count) { Ok(()) } else { Err(too_much_growth()) }
    }

    fn take_member(&self) -> io::Result<()> {
        if take(&self.members, 1) {
            return Ok(());
        }
        let message = format!("it has over {MOST_MEMBERS} members: if it is real, unpack it first");
        Err(io::Error::new(ErrorKind::FileTooLarge, message))
    }
}

fn take(left: &AtomicU64, count: u64) -> bool {
    left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(count)).is_ok()
}

/// Unpacks what is whole into `folder`, and returns warnings about the rest. An error refuses the whole archive.
pub fn unpack(archive: &Path, format: ArchiveFormat, folder: &Path, allowance: &Allowance) -> Result<Vec<String>> {
    fs::create_dir_all(folder)?;
    let mut unpacker =
        Unpacker { folder, allowance, whole_files: 0, warnings: Vec::new(), block: vec![0; BLOCK_BYTES] };
    let outcome = match format {
        ArchiveFormat::Tar => unpacker.unpack_tar(archive),
        ArchiveFormat::Zip => unpacker.unpack_zip(archive),
    };
    if let Err(error) = outcome {
        ensure!(!is_refusal(&error), error);
        let count = unpacker.whole_files;
        unpacker
            .warnings
            .push(format!("{}: it is cut short or damaged, after {count} files: {error}", folder.display()));
    }
    Ok(unpacker.warnings)
}

/// Whether an error comes from a limit, and not from damage.
fn is_refusal(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::FileTooLarge | ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn no_room(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    let message =
        format!("there is no room to unpack it in {}: {error}. Set TMPDIR to another folder", folder.display());
    io::Error::new(ErrorKind::StorageFull, message)
}

struct Unpacker<'a> {
    folder: &'a Path,
    allowance: &'a Allowance,
    whole_files: u64,
    warnings: Vec<String>,
    block: Vec<u8>,
}

impl Unpacker<'_> {
    fn unpack_tar(&mut self, path: &Path) -> io::Result<()> {
        let mut archive =
            tar::Archive::new(BufReader::with_capacity(BLOCK_BYTES, compression::open(path, Use::Kept)?.reader));
        // Archives that were joined with `cat` have blocks of zeros between them. This also reaches gzip's checksum.
        archive.set_ignore_zeros(true);
        for entry in archive.entries()? {
            let mut entry = entry?;
            self.allowance.take_member()?;
            let name = entry.path()?.into_owned();
            let entry_type = entry.header().entry_type();
            if entry_type.is_file() || entry_type.is_contiguous() || entry_type.is_gnu_sparse() {
                let size = entry.size();
                self.add_file(&name, size, &mut entry)?;
            } else if entry_type.is_hard_link() {
                self.add_hard_link(&name, &entry.link_name()?.unwrap_or_default());
            } else if !entry_type.is_dir() && !entry_type.is_pax_global_extensions() {
                self.leave_out(&name, "it is a link or a special file");
            }
        }
        Ok(())
    }

    fn unpack_zip(&mut self, path: &Path) -> io::Result<()> {
        let Ok(mut archive) = zip::ZipArchive::new(BufReader::new(File::open(path)?)) else {
            return self.unpack_zip_without_index(path);
        };
        for index in 0..archive.len() {
            let name = PathBuf::from(&*archive.name_for_index(index).transpose()?.unwrap_or_default());
            let outcome = archive.by_index(index).map_err(io::Error::from).and_then(|member| self.add_zipped(member));
            match outcome {
                Err(error) if is_refusal(&error) => return Err(error),
                Err(error) => {
                    // A member whose checksum is wrong may have wrong values anywhere.
                    if let Some(target) = self.target(&name) {
                        let _ = fs::remove_file(target);
                    }
                    self.leave_out(&name, &format!("it can't be unpacked: {error}"));
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// The index is at the end, so an archive that is cut short has none.
    fn unpack_zip_without_index(&mut self, path: &Path) -> io::Result<()> {
        let mut reader = BufReader::new(File::open(path)?);
        while let Some(member) = zip::read::read_zipfile_from_stream(&mut reader)? {
            self.add_zipped(member)?;
        }
        Ok(())
    }

    fn add_zipped(&mut self, mut member: zip::read::ZipFile<impl Read>) -> io::Result<()> {
        self.allowance.take_member()?;
        // Some of Windows' tools separate folders with backslashes.
        let name = PathBuf::from(member.name()?.replace('\\', "/"));
        if member.is_symlink() {
            self.leave_out(&name, "it is a link");
        } else if !member.is_dir() {
            let size = member.size();
            self.add_file(&name, size, &mut member)?;
        }
        Ok(())
    }

    /// None if the name has `..` in it.
    fn target(&self, name: &Path) -> Option<PathBuf> {
        let mut target = self.folder.to_owned();
        for component in name.components() {
            match component {
                Component::Normal(part) => target.push(part),
                Component::ParentDir => return None,
                _ => {}
            }
        }
        Some(target)
    }

    /// Makes the member's folder, and removes an earlier member of the same name.
    fn make_way(&self, name: &Path) -> io::Result<PathBuf> {
        let target = self.target(name).ok_or_else(|| io::Error::other("its name leads out of the archive"))?;
        fs::create_dir_all(target.parent().unwrap_or(self.folder))?;
        let _ = fs::remove_file(&target);
        Ok(target)
    }

    /// What a member that is cut short holds is kept, like a file that is cut short.
    fn add_file(&mut self, name: &Path, size: u64, contents: &mut dyn Read) -> io::Result<()> {
        self.allowance.take_bytes(size)?;
        let mut file = match self.make_way(name).and_then(File::create) {
            Ok(file) => file,
            Err(error) if is_refusal(&error) => return Err(no_room(error)),
            Err(error) => {
                self.leave_out(name, &error.to_string());
                return Ok(());
            }
        };
        let mut written = 0;
        loop {
            let count = contents.read(&mut self.block)?;
            written += count as u64;
            if written > size || (count == 0 && written < size) {
                return Err(io::Error::other(format!("{} doesn't have its stated size", name.display())));
            }
            if count == 0 {
                self.whole_files += 1;
                return Ok(());
            }
            file.write_all(&self.block[..count]).map_err(no_room)?;
        }
    }

    /// tar stores a file with several names once. The other names can lead only to a member that is already unpacked.
    fn add_hard_link(&mut self, name: &Path, original: &Path) {
        let Some(original) = self.target(original).filter(|original| original.is_file()) else {
            return self.leave_out(name, "it is a link to a file outside the archive");
        };
        // tar also stores a file that it was given twice as a link to itself.
        if self.target(name).as_ref() != Some(&original)
            && let Err(error) = self.make_way(name).and_then(|target| fs::hard_link(original, target))
        {
            self.leave_out(name, &error.to_string());
        }
    }

    fn leave_out(&mut self, name: &Path, cause: &str) {
        self.warnings.push(format!("{}/{}: left out, since {cause}", self.folder.display(), name.display()));
    }
}
