//! The command line of NPKit's converter, as one of `cclscope trace`.

use anyhow::{Context, Result};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Returns our arguments, and the folder that the converter would make. `cclscope` may stand for `python`, for
/// `python` and its script, or with `trace` for both.
pub fn translate(arguments: Vec<OsString>) -> (Vec<OsString>, Option<PathBuf>) {
    let first = arguments.get(1).map_or(&b""[..], |first| first.as_bytes());
    let skipped = match first {
        _ if first == b"trace" || first.ends_with(b"npkit_trace_generator.py") => 2,
        _ if first.starts_with(b"--npkit_") || first.starts_with(b"--output_dir") => 1,
        _ => return (arguments, None),
    };
    let (mut ours, mut folder, mut rest) =
        (vec![arguments[0].clone(), "trace".into()], None, arguments.into_iter().skip(skipped));
    while let Some(argument) = rest.next() {
        let mut halves = argument.as_bytes().splitn(2, |&byte| byte == b'=');
        let flag = halves.next().unwrap_or_default();
        let is_its = flag == b"--npkit_dump_dir" || flag == b"--output_dir";
        match is_its
            .then(|| halves.next().map(|value| OsStr::from_bytes(value).to_owned()).or_else(|| rest.next()))
            .flatten()
        {
            Some(value) if flag == b"--output_dir" => {
                ours.extend(["-o".into(), folder.insert(PathBuf::from(value)).join("npkit_event_trace.json").into()])
            }
            Some(value) => ours.push(value),
            None => ours.push(argument),
        }
    }
    (ours, folder)
}

pub fn make(folder: Option<PathBuf>) -> Result<()> {
    folder.map_or(Ok(()), |folder| {
        std::fs::create_dir_all(&folder).with_context(|| format!("can't make {}", folder.display()))
    })
}
