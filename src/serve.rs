//! `cclscope serve --stdio`: a [`Profile`] for the Python package, over the standard input and output.
//!
//! The protocol is private. The server first writes one line of JSON with its `protocol` number. Then each request is a
//! line of JSON. Each answer is a line `{"failed": BOOL, "bytes": N}` and N more bytes: the result, or the error's
//! message. A path is the list of its bytes. The server ends when its input does.

use crate::export::parquet;
use crate::profile::{Options, Profile};
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

/// Raise it, here and in python/cclscope/_server.py, with every change to a request, an answer or the Spark job's stages.
pub const PROTOCOL: u32 = 3;

#[derive(Deserialize)]
#[serde(tag = "request", rename_all = "snake_case", deny_unknown_fields)]
enum Request {
    /// The answer is JSON, with all that the profile has beside its tables.
    Open(OpenRequest),
    /// The answer is a Parquet file.
    Table {
        name: String,
    },
    /// The answer is JSON.
    WhatIf {
        fixes: Vec<String>,
        scales: Vec<String>,
    },
    /// The answer is a Parquet file.
    PathOf {
        seq: u64,
        comm: Option<String>,
    },
    WriteReport {
        path: PathBytes,
    },
    WriteTimeline {
        path: PathBytes,
    },
    WriteTraces {
        path: PathBytes,
    },
    WriteParquet {
        path: PathBytes,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OpenRequest {
    inputs: Vec<PathBytes>,
    attempt: Option<usize>,
    npkit_header: Option<PathBytes>,
    #[serde(default)]
    warmup: usize,
    /// In seconds.
    hang_timeout: Option<f64>,
    baseline: Option<PathBytes>,
}

#[derive(Deserialize)]
struct PathBytes(Vec<u8>);

impl PathBytes {
    fn into_path(self) -> PathBuf {
        OsString::from_vec(self.0).into()
    }
}

pub fn run() -> Result<()> {
    serve(io::stdin().lock(), io::stdout().lock()).context("can't talk to the client")
}

fn serve(requests: impl BufRead, mut out: impl Write) -> io::Result<()> {
    writeln!(out, "{}", json!({"protocol": PROTOCOL, "version": env!("CARGO_PKG_VERSION")}))?;
    out.flush()?;
    let mut profile = None;
    for line in requests.split(b'\n') {
        let outcome = answer(&mut profile, &line?);
        let failed = outcome.is_err();
        let body = outcome.unwrap_or_else(|error| crate::export::errors::message(&error).into_bytes());
        writeln!(out, "{}", json!({"failed": failed, "bytes": body.len()}))?;
        out.write_all(&body)?;
        out.flush()?;
    }
    Ok(())
}

fn answer(profile: &mut Option<Profile>, line: &[u8]) -> Result<Vec<u8>> {
    let request = serde_json::from_slice(line).context("can't read the request")?;
    let opened = profile.as_ref().context("no input is open");
    let mut body = Vec::new();
    match request {
        Request::Open(request) => body = overview(profile.insert(open(request)?)),
        Request::Table { name } => parquet::write_table(opened?.table(&name)?, &mut body)?,
        Request::WhatIf { fixes, scales } => {
            body = serde_json::to_vec(&opened?.what_if(&borrowed(&fixes), &borrowed(&scales))?)?;
        }
        Request::PathOf { seq, comm } => parquet::write_table(&opened?.path_of(seq, comm.as_deref())?, &mut body)?,
        Request::WriteReport { path } => opened?.write_report(path.into_path())?,
        Request::WriteTimeline { path } => opened?.write_timeline(path.into_path())?,
        Request::WriteTraces { path } => opened?.write_traces(path.into_path())?,
        Request::WriteParquet { path } => opened?.write_parquet(path.into_path())?,
    }
    Ok(body)
}

fn borrowed(texts: &[String]) -> Vec<&str> {
    texts.iter().map(String::as_str).collect()
}

fn open(request: OpenRequest) -> Result<Profile> {
    let hang_timeout = request.hang_timeout.map(Duration::try_from_secs_f64).transpose();
    let options = Options {
        attempt: request.attempt,
        npkit_header: request.npkit_header.map(PathBytes::into_path),
        warmup: request.warmup,
        hang_timeout: hang_timeout.context("hang_timeout is out of range")?,
        baseline: request.baseline.map(PathBytes::into_path),
    };
    Ok(Profile::open_with(request.inputs.into_iter().map(PathBytes::into_path), &options)?)
}

fn overview(profile: &Profile) -> Vec<u8> {
    let overview = json!({
        "verdict": profile.verdict(),
        "findings": profile.findings(),
        "unjudged": profile.unjudged(),
        "summary": profile.summary(),
        "warnings": profile.warnings(),
        "notes": profile.notes(),
        "table_names": Vec::from_iter(profile.tables().iter().map(|table| table.key())),
    });
    overview.to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bad_request_gets_an_error_and_the_next_is_still_answered() {
        let requests = b"\xff not JSON\n\n{\"request\": \"dance\"}\n{\"request\": \"open\", \"inputs\": 3}\n\
                         {\"request\": \"table\", \"name\": \"ranks\"}\n";
        let mut out = Vec::new();
        serve(&requests[..], &mut out).unwrap();
        let out = String::from_utf8(out).unwrap();
        assert_eq!(out.matches("\"failed\":true").count(), 5, "{out}");
        assert_eq!(out.matches("can't read the request").count(), 4, "{out}");
        assert!(out.ends_with("no input is open"), "{out}");
    }
}
