//! A libFuzzer target for every reader. It unpacks its input into a folder, and makes that folder's report and timeline.
//!
//! An input is several files, joined as `tail -v -n +1 *` prints them. The seeds alone decide which reader is fuzzed.

#![no_main]

use cclscope::Profile;
use memchr::memmem;
use std::path::Path;
use std::sync::Mutex;
use std::{fs, panic};

const NAME_START: &[u8] = b"==> ";
const NAME_END: &[u8] = b" <==\n";
const NEXT_FILE: &[u8] = b"\n==> ";
const LONGEST_NAME: usize = 100;

/// The parts of a chunk's header, which docs/capture-format.md describes.
const CHUNK_MAGIC: &[u8] = b"CCLS";
const PAYLOAD_SIZE_AT: usize = 8;
const PAYLOAD_CHECKSUM_AT: usize = 52;
const HEADER_CHECKSUM_AT: usize = 56;
const HEADER_SIZE: usize = 60;

struct Panic {
    /// The file and line, in a form that suits a file's name.
    place: String,
    message: String,
}

/// The current input's first panic, on any thread.
static FIRST_PANIC: Mutex<Option<Panic>> = Mutex::new(None);

libfuzzer_sys::fuzz_target!(init: panic::set_hook(Box::new(remember_panic)), |input: &[u8]| {
    let scratch = tempfile::tempdir().expect("TMPDIR is writable");
    let folder = scratch.path().join("input");
    unpack(input, &folder);
    // The hook has kept the panic, and the fuzzer goes on to find the next.
    let _ = panic::catch_unwind(|| read(&folder, scratch.path()));
    if let Some(panic) = FIRST_PANIC.lock().unwrap().take() {
        keep_finding(&panic, input);
    }
});

/// An error is a proper answer to bad input.
fn read(folder: &Path, outputs: &Path) -> Result<(), cclscope::Error> {
    let profile = Profile::open([folder])?;
    profile.write_report(outputs.join("report.html"))?;
    profile.write_timeline(outputs.join("timeline.json"))
}

fn unpack(input: &[u8], folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let mut rest = input.strip_prefix(NAME_START).unwrap_or(input);
    while let Some((name, after_name)) = split_once(rest, NAME_END) {
        let (bytes, later_files) = split_once(after_name, NEXT_FILE).unwrap_or((after_name, &[]));
        let name = plain_name(name);
        let bytes = if name.ends_with(".ccls") { mend_chunks(bytes) } else { bytes.to_vec() };
        // The name may be empty or `..`, and then there is no such file.
        let _ = fs::write(folder.join(name), bytes);
        rest = later_files;
    }
}

fn split_once<'a>(bytes: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = memmem::find(bytes, separator)?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}

/// A name without slashes, which can't lead out of the folder.
fn plain_name(bytes: &[u8]) -> String {
    let plain = bytes.iter().filter(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    plain.take(LONGEST_NAME).map(|&byte| char::from(byte)).collect()
}

/// Gives each chunk of a capture the size and checksums that fit, so that the reader doesn't drop it as damaged.
fn mend_chunks(capture: &[u8]) -> Vec<u8> {
    let mut mended = capture.to_vec();
    let mut end = capture.len();
    for start in memmem::rfind_iter(capture, CHUNK_MAGIC) {
        if let Some((header, payload)) = mended[start..end].split_at_mut_checked(HEADER_SIZE) {
            put(header, PAYLOAD_SIZE_AT, payload.len() as u32);
            put(header, PAYLOAD_CHECKSUM_AT, crc32fast::hash(payload));
            put(header, HEADER_CHECKSUM_AT, crc32fast::hash(&header[..HEADER_CHECKSUM_AT]));
        }
        end = start;
    }
    mended
}

fn put(header: &mut [u8], at: usize, value: u32) {
    header[at..at + size_of::<u32>()].copy_from_slice(&value.to_le_bytes());
}

fn remember_panic(info: &panic::PanicHookInfo) {
    let place = info.location().map(|place| format!("{}-{}", place.file().replace('/', "_"), place.line()));
    let message = format!("{info}\n");
    FIRST_PANIC.lock().unwrap().get_or_insert(Panic { place: place.unwrap_or_default(), message });
}

/// Keeps the first input for each place that panics, both joined and as a folder that `cclscope report` takes.
fn keep_finding(panic: &Panic, input: &[u8]) {
    let finding = Path::new("findings").join(format!("panic-{}", panic.place));
    if finding.exists() {
        return;
    }
    unpack(input, &finding.join("input"));
    fs::write(finding.join("joined"), input).unwrap();
    fs::write(finding.join("message"), &panic.message).unwrap();
}
