//! The file that `VGPU_LOG` names, in which tests see what ran and in which order.
//!
//! All processes append to it. A line is `PID DEVICE begin KERNEL`, `PID DEVICE end KERNEL`,
//! `PID DEVICE event timing` or `PID DEVICE event plain`, and is written when the stream gets there.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = std::env::var_os("VGPU_LOG")?;
    let file = File::options().create(true).append(true).open(&path);
    Some(file.unwrap_or_else(|error| lacks!("can't open {}: {error}", path.display())))
});

pub fn write(device: i32, what: &str, name: &str) {
    if let Some(mut file) = FILE.as_ref() {
        // One write for each line keeps the lines of different processes apart.
        let line = format!("{} {device} {what} {name}\n", std::process::id());
        file.write_all(line.as_bytes()).unwrap_or_else(|error| lacks!("can't write to VGPU_LOG: {error}"));
    }
}
