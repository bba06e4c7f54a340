//! Asks the formats about each file, and goes into folders and archives.

use super::archive::{self, Allowance, ArchiveFormat};
use super::listing::{Listed, Listing, canonical};
use crate::input::compression::{Compression, plain_name, unsupported_packing};
use crate::input::format::{Candidate, Format, Runs, Unusable};
use crate::input::scratch::{Scratch, shown};
use crate::input::warnings::{cant_read, left_out};
use crate::model::{REPORT_START, TIMELINE_START};
use anyhow::{Error, Result, bail, ensure};
use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::fs;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// A download of several hosts' archives has two levels.
const MOST_ARCHIVE_LEVELS: usize = 4;
/// Files whose first so many bytes differ are not compared any further.
const FINGERPRINT_BYTES: usize = 4 << 10;

/// A file that has one of the formats.
#[derive(Default)]
pub struct InputFile {
    /// Where its reader finds it.
    pub path: PathBuf,
    /// As the user knows it.
    pub shown: PathBuf,
    /// The index of its format.
    pub format: usize,
    /// See `Runs::ByFile`.
    pub place: Option<String>,
    /// A hash of its start, once that is decompressed.
    pub fingerprint: u64,
    /// A hash of all its bytes, if another file may have the same.
    pub digest: Option<u64>,
    pub is_compressed: bool,
}

/// What some files have turned out to be.
#[derive(Default)]
pub struct Examined {
    pub inputs: Vec<InputFile>,
    /// The files that have none of the formats, as the user knows them.
    pub skipped: Vec<PathBuf>,
    /// About damage.
    pub warnings: Vec<String>,
}

impl Examined {
    pub fn append(&mut self, mut other: Examined) {
        self.inputs.append(&mut other.inputs);
        self.skipped.append(&mut other.skipped);
        self.warnings.append(&mut other.warnings);
    }
}

/// How a file was reached.
#[derive(Clone, Copy, Default)]
struct Route<'a> {
    /// The user has named this very file.
    is_named: bool,
    /// How many archives it is in.
    levels: usize,
    /// That of the outermost archive.
    allowance: Option<&'a Allowance>,
}

pub struct Examiner<'a> {
    formats: &'a [Format],
    scratch: &'a Scratch,
    /// The canonical paths of the files that have been examined.
    seen: Mutex<FxHashSet<PathBuf>>,
}

impl<'a> Examiner<'a> {
    pub fn new(formats: &'a [Format], scratch: &'a Scratch) -> Examiner<'a> {
        Examiner { formats, scratch, seen: Mutex::default() }
    }

    /// None if all of the folder's files have been examined before.
    pub fn folder(&self, folder: &Path) -> Result<Option<Examined>> {
        let mut listing = Listing::of(folder)?;
        let count = listing.files.len();
        listing.files.retain(|file| self.is_new(&file.canonical));
        let is_repeat = listing.files.len() < count;
        let examined = self.listing(listing, Route::default());
        Ok((!is_repeat || !examined.inputs.is_empty()).then_some(examined))
    }

    /// Whether the file is reached for the first time.
    fn is_new(&self, canonical: &Path) -> bool {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner).insert(canonical.to_owned())
    }

    /// Keeps those of the user's files that have not been examined before.
    pub fn retain_new(&self, paths: &mut Vec<&PathBuf>) {
        paths.retain(|path| self.is_new(&canonical(path)));
    }

    pub fn named_file(&self, path: &Path) -> Result<Examined> {
        self.file(path, Route { is_named: true, ..Route::default() })
    }

    fn listing(&self, listing: Listing, route: Route) -> Examined {
        let each: Vec<Examined> = listing.files.into_par_iter().map(|file| self.listed(&file, route)).collect();
        let mut all = Examined { warnings: listing.warnings, ..Examined::default() };
        for examined in each {
            all.append(examined);
        }
        all
    }

    fn listed(&self, file: &Listed, route: Route) -> Examined {
        match self.file(&file.path, route) {
            Ok(examined) => examined,
            // The size cap of a running job deletes files at any time.
            Err(_) if !file.path.exists() => Examined::default(),
            Err(error) => Examined { warnings: vec![warning(&file.path, &error)], ..Examined::default() },
        }
    }

    fn file(&self, path: &Path, route: Route) -> Result<Examined> {
        let candidate = Candidate::new(path, self.scratch);
        match ArchiveFormat::of(&candidate)? {
            Some(ArchiveFormat::Tar) => return self.archive(path, ArchiveFormat::Tar, route),
            // Checkpoints, wheels and spreadsheets are zip archives too, and are not worth unpacking.
            Some(ArchiveFormat::Zip) if route.is_named || has_name_of_zip(path) => {
                return self.archive(candidate.on_disk()?, ArchiveFormat::Zip, route);
            }
            _ => {}
        }
        if Compression::of(candidate.start()?).is_some() && candidate.is_compressed()? {
            let levels = next_level(route)?;
            return self.file(decompress(&candidate, route)?, Route { levels, ..route });
        }
        for (index, format) in self.formats.iter().enumerate() {
            if (format.recognises)(&candidate)? {
                return self.input(candidate, index, route);
            }
        }
        let start = candidate.start()?;
        if let Some(packing) = unsupported_packing(start) {
            bail!("it is packed with {packing}, and cclscope unpacks only tar, zip, gzip and zstd");
        }
        let is_our_output = [TIMELINE_START, REPORT_START].iter().any(|ours| start.starts_with(ours.as_bytes()));
        let skipped = if is_our_output { Vec::new() } else { vec![shown(path)] };
        Ok(Examined { skipped, ..Examined::default() })
    }

    fn input(&self, candidate: Candidate, format: usize, route: Route) -> Result<Examined> {
        let start = candidate.start()?;
        let mut file = InputFile {
            path: candidate.path.to_owned(),
            shown: shown(candidate.path),
            format,
            place: match self.formats[format].runs {
                Runs::ByFile { place, .. } => place(&candidate),
                Runs::ByReader => None,
            },
            fingerprint: FxBuildHasher.hash_one(&start[..start.len().min(FINGERPRINT_BYTES)]),
            digest: None,
            is_compressed: candidate.is_compressed()?,
        };
        let mut warnings = Vec::new();
        if let Some(decompressed) = candidate.into_decompressed() {
            charge(&decompressed.path, route)?;
            if decompressed.is_cut {
                warnings.push(format!("{}: its compressed data is cut short", file.shown.display()));
            }
            file.path = decompressed.path;
        }
        Ok(Examined { inputs: vec![file], warnings, ..Examined::default() })
    }

    fn archive(&self, path: &Path, format: ArchiveFormat, route: Route) -> Result<Examined> {
        let levels = next_level(route)?;
        let own_allowance = Allowance::for_archive(fs::metadata(path)?.len());
        let allowance = route.allowance.unwrap_or(&own_allowance);
        let folder = self.scratch.place_for(path)?;
        let warnings = archive::unpack(path, format, &folder, allowance)?;
        let mut examined = Examined { warnings, ..Examined::default() };
        let inside = Route { is_named: false, levels, allowance: Some(allowance) };
        examined.append(self.listing(Listing::of(&folder)?, inside));
        Ok(examined)
    }
}

fn next_level(route: Route) -> Result<usize> {
    ensure!(route.levels < MOST_ARCHIVE_LEVELS, "it is packed over {MOST_ARCHIVE_LEVELS} levels deep");
    Ok(route.levels + 1)
}

fn decompress<'a>(candidate: &'a Candidate, route: Route) -> Result<&'a Path> {
    let path = candidate.on_disk()?;
    charge(path, route)?;
    Ok(path)
}

/// What a member of an archive is decompressed to counts as coming out of that archive.
fn charge(decompressed: &Path, route: Route) -> Result<()> {
    if let Some(allowance) = route.allowance
        && let Err(error) = allowance.take_bytes(fs::metadata(decompressed)?.len())
    {
        fs::remove_file(decompressed)?;
        return Err(error.into());
    }
    Ok(())
}

fn has_name_of_zip(path: &Path) -> bool {
    Path::new(plain_name(path)).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zip"))
}

/// Why a file is left out.
pub fn warning(path: &Path, error: &Error) -> String {
    match error.downcast_ref::<Unusable>() {
        Some(cause) => format!("{}: left out, since {cause}", path.display()),
        None => left_out(&format!("{}: {error:#}", cant_read(path))),
    }
}
