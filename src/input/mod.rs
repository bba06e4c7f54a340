//! Every format that cclscope reads, its own capture included.
//!
//! To add a format, write a file with a [`Format`] and an [`Input`], and add a line to `FORMATS`. Most formats
//! need only a function that parses their files: `parsed::input` makes the `Input`, as in `flight_recorder.rs`.

pub mod capture;
mod compression;
mod find;
mod flight_recorder;
mod footprint;
mod format;
mod guarded;
mod inspector;
mod json;
mod kernels;
mod kineto;
mod logs;
mod loose;
mod marked;
mod ndtimeline;
mod npkit;
mod nsight;
mod open;
mod parsed;
mod pickle;
mod profiled;
mod ranks;
mod rocprof;
mod runs;
mod scratch;
mod sqlite;
pub mod text;
mod tt_metal;
mod warnings;
mod words;
mod xla;

pub use format::{Description, Format, Input, Options, Recent, RecentWindow};
pub use scratch::Scratch;

use anyhow::Result;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// From the format that says most about an operation to the one that says least. Where several inputs have a rank's
/// operations, the job takes those of the first.
const FORMATS: [Format; 11] = [
    capture::FORMAT,
    kineto::FORMAT,
    nsight::FORMAT,
    rocprof::FORMAT,
    xla::FORMAT,
    npkit::FORMAT,
    inspector::FORMAT,
    tt_metal::FORMAT,
    ndtimeline::FORMAT,
    flight_recorder::FORMAT,
    logs::FORMAT,
];

/// The inputs that were found, one for each format.
pub struct Opened {
    /// In the order of `FORMATS`.
    pub inputs: Vec<Box<dyn Input>>,
    /// About the files that are left out.
    pub warnings: Vec<String>,
    /// Holds what was unpacked, for as long as the inputs need it.
    pub scratch: Arc<Scratch>,
    /// The size of the inputs' files.
    pub file_bytes: u64,
}

/// Opens the files, and what is in the folders and archives.
pub fn open(paths: &[PathBuf], options: &Options) -> Result<Opened> {
    let scratch = Arc::new(Scratch::default());
    open_with(paths, options, &scratch).map_err(|error| guarded::translate_error(error, &scratch))
}

fn open_with(paths: &[PathBuf], options: &Options, scratch: &Arc<Scratch>) -> Result<Opened> {
    let find::Found { files, mut warnings } = find::find(paths, options.npkit_header.as_deref(), &FORMATS, scratch)?;
    let mut opener = open::Opener::new(options);
    for (format, files) in FORMATS.iter().zip(files) {
        opener.add(format, files)?;
    }
    let file_bytes = opener.file_bytes;
    let inputs = guarded::guard(opener.finish(&mut warnings)?, scratch.clone());
    let warnings = warnings.iter().map(|warning| scratch.translate(warning)).collect();
    Ok(Opened { inputs, warnings, scratch: scratch.clone(), file_bytes })
}

/// Whether a file has one of the formats.
pub fn is_input(path: &Path) -> bool {
    find::is_input(path, &FORMATS)
}
