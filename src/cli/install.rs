//! The files that go with the binary: beside it after `cargo build`, and otherwise unpacked from it on first use.

use anyhow::{Context, Result, ensure};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub const RUNTIME: &str = "libcclscope.so";

struct Bundle {
    hash: u64,
    files: &'static [(&'static str, &'static [u8])],
}

static BUNDLE: Bundle = include!(concat!(env!("OUT_DIR"), "/bundle.rs"));

/// The folder appears whole or not at all, so any number of processes on any hosts may do this at once. It is named by
/// its content, so a newer cclscope leaves a running job's files alone.
fn unpack(home: &Path) -> io::Result<PathBuf> {
    let folder = home.join(format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), BUNDLE.hash));
    if folder.is_dir() {
        return Ok(folder);
    }
    // Other users of the install need these too.
    let open = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o755));
    let missing: Vec<_> = home.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(home)?;
    missing.into_iter().try_for_each(open)?;
    let fresh = tempfile::Builder::new().prefix(".unpacking").tempdir_in(home)?;
    for (name, bytes) in BUNDLE.files {
        if folder.is_dir() {
            return Ok(folder);
        }
        let path = fresh.path().join(name);
        fs::create_dir_all(path.parent().unwrap_or(home))?;
        let mut file = File::create(&path)?;
        file.write_all(bytes).and_then(|()| file.sync_data())?;
        path.ancestors().take_while(|&above| above != home).try_for_each(open)?;
    }
    fs::rename(fresh.path(), &folder).or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
    Ok(folder)
}

/// Under the install's `lib`, which every node sees that sees the binary. If that is read-only, in the user's cache.
fn unpacked(binary: &Path) -> Result<PathBuf> {
    let own = binary.ancestors().nth(2).unwrap_or(binary).join("lib/cclscope");
    unpack(&own).or_else(|error| {
        let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let cause = format!("can't write to {}: {error}", own.display());
        let cache = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache"))).context(cause.clone())?.join("cclscope");
        let is_new = !cache.exists();
        let folder = unpack(&cache).with_context(|| format!("{cause}, nor to {}", cache.display()))?;
        if is_new {
            super::warn(&format!("{cause}. The runtime is in {} instead, which all nodes must see. If the install's owner runs `cclscope paths`, it is there for all", cache.display()));
        }
        Ok(folder)
    })
}

pub fn find(name: &str) -> Result<PathBuf> {
    let binary = std::env::current_exe().context("can't tell where cclscope is")?;
    if binary.with_file_name(name).is_file() {
        return Ok(binary.with_file_name(name));
    }
    let is_brought = BUNDLE.files.iter().any(|(known, _)| Path::new(known).starts_with(name));
    ensure!(is_brought, "{} is missing: `cargo build --release` makes it", binary.with_file_name(name).display());
    let path = unpacked(&binary)?.join(name);
    ensure!(
        path.exists(),
        "{} is missing: remove the folder with the version in its name, and it is made again",
        path.display()
    );
    Ok(path)
}
