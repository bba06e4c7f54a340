//! Tells a capture's files from others, and reads them into one stream for each process.

use crate::input::compression::plain_name;
use crate::input::format::{Candidate, Unusable};
use crate::input::warnings::{cant_read, left_out};
use anyhow::Result;
use cclscope_capture::read::{self, Horizon, Reader, Stream};
use cclscope_capture::{EXTENSION, Header};
use rayon::prelude::*;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Files differ in size, so each core gets several shares of them.
const SHARES_PER_CORE: usize = 8;
const NO_CHUNK: &str = "it has no whole chunk";

/// A capture is known by its name, in case its start is damaged, or by its start, in case it was renamed.
pub fn recognises(candidate: &Candidate) -> Result<bool> {
    let has_our_name =
        Path::new(plain_name(candidate.path)).extension().is_some_and(|extension| extension == EXTENSION);
    if !has_our_name && Header::decode(candidate.start()?).is_none() {
        return Ok(false);
    }
    anyhow::ensure!(read::has_chunk(candidate.on_disk()?)?, Unusable(NO_CHUNK));
    Ok(true)
}

/// Returns the streams, and a sentence for each damaged place.
pub fn read(files: &[PathBuf], horizon: &Horizon) -> (Vec<Stream>, Vec<String>) {
    let share = files.len().div_ceil(SHARES_PER_CORE * rayon::current_num_threads()).max(1);
    let shares = files.par_chunks(share).enumerate();
    let readers: Vec<_> = shares.map(|(index, files)| read_share(files, index * share, horizon)).collect();
    let mut all = Reader::default();
    for reader in readers {
        all.append(reader);
    }
    all.finish()
}

fn read_share(files: &[PathBuf], files_before: usize, horizon: &Horizon) -> Reader {
    let mut reader = Reader::after(files_before);
    for path in files {
        match reader.add_since(path, horizon) {
            Ok(true) => {}
            Ok(false) => reader.warn(format!("{}: left out, since {NO_CHUNK}", path.display())),
            // The size cap of a running job has deleted it.
            Err(_) if !path.exists() => {}
            Err(error) => reader.warn(left_out(&format!("{}: {error}", cant_read(path)))),
        }
    }
    reader
}

/// Whether later segments of its process hold more than `length` of time without it. That is so if the segment after
/// the next one alone took longer than that to write.
pub fn is_older_than(segment: &Path, length: Duration) -> bool {
    let Some((next, after_next)) = last_written(segment, 1).zip(last_written(segment, 2)) else { return false };
    after_next.duration_since(next).is_ok_and(|writing| writing > length)
}

/// When the segment that comes `later` segments after this one was last written to, if there is one.
fn last_written(segment: &Path, later: u64) -> Option<SystemTime> {
    let name = segment.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
    let (stem, number) = name.rsplit_once('.')?;
    let number: u32 = number.parse().ok()?;
    let later_name = format!("{stem}.{:04}.{EXTENSION}", u64::from(number) + later);
    fs::metadata(segment.with_file_name(later_name)).and_then(|metadata| metadata.modified()).ok()
}
