//! The command line of NPKit's converter, as one of `cclscope trace`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub struct Translated {
    pub arguments: Vec<OsString>,
    /// The folder that the converter would make.
    pub output_folder: Option<PathBuf>,
}

/// How many of the first arguments name the converter, if the line is one of its. `cclscope` may stand for `python`, for
/// `python` and its script, or with `trace` for both.
fn command_words(arguments: &[OsString]) -> Option<usize> {
    let first = arguments.get(1)?.as_bytes();
    if first == b"trace" || first.ends_with(b"npkit_trace_generator.py") {
        Some(2)
    } else {
        (first.starts_with(b"--npkit_") || first.starts_with(b"--output_dir")).then_some(1)
    }
}

/// The value of `flag`, if `argument` is that flag. The value follows an equals sign, or is the next argument.
fn value_of(flag: &str, argument: &OsStr, rest: &mut impl Iterator<Item = OsString>) -> Option<OsString> {
    match argument.as_bytes().strip_prefix(flag.as_bytes())? {
        [] => rest.next(),
        [b'=', value @ ..] => Some(OsStr::from_bytes(value).to_owned()),
        _ => None,
    }
}

pub fn translate(arguments: Vec<OsString>) -> Translated {
    let Some(skipped) = command_words(&arguments) else { return Translated { arguments, output_folder: None } };
    let mut ours = Translated { arguments: vec![arguments[0].clone(), "trace".into()], output_folder: None };
    let mut rest = arguments.into_iter().skip(skipped);
    while let Some(argument) = rest.next() {
        if let Some(folder) = value_of("--output_dir", &argument, &mut rest).map(PathBuf::from) {
            ours.arguments.extend(["-o".into(), folder.join("npkit_event_trace.json").into()]);
            ours.output_folder = Some(folder);
        } else {
            ours.arguments.push(value_of("--npkit_dump_dir", &argument, &mut rest).unwrap_or(argument));
        }
    }
    ours
}
