//! The file that `VGPU_LOG` names, in which tests see what ran and in which order.
//!
//! All processes append to it. A line is `PID DEVICE begin KERNEL`, `PID DEVICE end KERNEL`,
//! `PID DEVICE event timing` or `PID DEVICE event plain`, and is written when the stream gets there.

use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

/// None unless its variable is set.
pub type LogFile = LazyLock<Option<File>>;

static FILE: LogFile = LazyLock::new(|| open("VGPU_LOG"));

pub fn open(variable: &str) -> Option<File> {
    let path = std::env::var_os(variable)?;
    let file = File::options().create(true).append(true).open(&path);
    Some(file.unwrap_or_else(|error| lacks!("can't open {}: {error}", path.display())))
}

pub fn append(file: &LogFile, device: i32, text: Arguments) {
    if let Some(mut file) = file.as_ref() {
        // One write for each line keeps the lines of different processes apart.
        let line = format!("{} {device} {text}\n", std::process::id());
        file.write_all(line.as_bytes()).unwrap_or_else(|error| lacks!("can't write to a log: {error}"));
    }
}

pub fn write(device: i32, what: &str, name: &str) {
    append(&FILE, device, format_args!("{what} {name}"));
}
