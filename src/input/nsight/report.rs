//! Nsight's own report files, which only `nsys` can read.

use super::session::Session;
use crate::input::compression::{self, Use};
use crate::input::format::Candidate;
use crate::input::scratch::shown;
use crate::input::sqlite::Database;
use anyhow::{Context, Result, bail};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

/// The start of a `.nsys-rep` and of the older `.qdrep`.
pub const MAGIC: &[u8] = b"NVIDIA Tegra Profiler Report";
/// Without this option, an export drops NCCL's sizes and communicators.
const WITH_PAYLOADS: &str = "--include-json=true";

/// The command that exports a report with all that cclscope reads.
pub fn export_command(report: &Path) -> String {
    let export = quoted(&report.with_extension("sqlite"));
    format!("nsys export --type=sqlite {WITH_PAYLOADS} --force-overwrite=true --output={export} {}", quoted(report))
}

/// For a shell.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-+,:@%".contains(letter));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Makes `export`, which is in the scratch folder, an export of the report.
pub fn export_to(report: &Candidate, export: &Path) -> Result<()> {
    if let Some(own) = own_export(report)? {
        return Ok(std::os::unix::fs::symlink(std::path::absolute(own)?, export)?);
    }
    // nsys goes by the endings of both names, so it works in a folder of its own.
    let folder = tempfile::tempdir_in(export.parent().context("there is no scratch folder")?)?;
    let ending = if report.path.extension().is_some_and(|ending| ending == "qdrep") { "qdrep" } else { "nsys-rep" };
    let input = folder.path().join("report").with_extension(ending);
    if report.is_compressed()? {
        std::io::copy(&mut compression::open(report.path, Use::Kept)?.reader, &mut std::fs::File::create(&input)?)?;
    } else {
        std::os::unix::fs::symlink(std::path::absolute(report.path)?, &input)?;
    }
    let output = folder.path().join("report.sqlite");
    let mut ran = run_nsys(&input, &output, &[WITH_PAYLOADS], report.path)?;
    // An older nsys lacks the option.
    if !ran.status.success() && messages(&ran).contains("include-json") {
        ran = run_nsys(&input, &output, &[], report.path)?;
    }
    if !ran.status.success() || !output.exists() {
        let messages = messages(&ran).replace(&*input.to_string_lossy(), &shown(report.path).to_string_lossy());
        bail!("nsys can't export it: {messages}. The nsys on the PATH must be as new as the one that wrote the report");
    }
    Ok(std::fs::rename(output, export)?)
}

/// The export beside a report, if it is of the same session. A report names its session near its start.
fn own_export(report: &Candidate) -> Result<Option<PathBuf>> {
    let path = report.path.with_extension("sqlite");
    let mut session = Session::default();
    if Database::open(&path).and_then(|database| session.read(&database)).is_err() {
        return Ok(None);
    }
    let is_own = match session.id {
        Some(id) if has_session_ids(report)? => report.has(&id)?,
        _ => true,
    };
    Ok(is_own.then_some(path))
}

/// Whether the report's start has anything in the form of a UUID.
fn has_session_ids(report: &Candidate) -> Result<bool> {
    const FORM: &[u8] = b"00000000-0000-0000-0000-000000000000";
    let fits = |(&byte, &form): (&u8, &u8)| if form == b'-' { byte == b'-' } else { byte.is_ascii_hexdigit() };
    Ok(report.start()?.windows(FORM.len()).any(|window| window.iter().zip(FORM).all(fits)))
}

fn run_nsys(input: &Path, output: &Path, options: &[&str], report: &Path) -> Result<Output> {
    let mut command = Command::new("nsys");
    command.args(["export", "--type=sqlite", "--force-overwrite=true"]).args(options).arg("--output").arg(output);
    match command.arg(input).stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            "only nsys can read an Nsight Systems report, and it is not on the PATH. Export the report with `{}`",
            export_command(&shown(report))
        ),
        ran => ran.context("nsys can't be started"),
    }
}

/// What nsys has printed, on one line and without its progress bar.
fn messages(ran: &Output) -> String {
    let printed = String::from_utf8_lossy(if ran.stderr.trim_ascii().is_empty() { &ran.stdout } else { &ran.stderr });
    let lines = printed.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('['));
    let text = Vec::from_iter(lines.take(3)).join(" ");
    if text.is_empty() { ran.status.to_string() } else { text.trim_end_matches('.').to_owned() }
}
