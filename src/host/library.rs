//! NCCL's and RCCL's files: where they are, and what they are. None is loaded into this process.

use anyhow::{Context, Result, anyhow, ensure};
use memchr::memmem;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectKind, ObjectSymbol};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const NAMES: [&str; 2] = ["libnccl.so.2", "librccl.so.1"];
/// Where the wheels of NVIDIA's NCCL and of PyTorch for ROCm keep theirs.
const IN_SITE_PACKAGES: [&str; 2] = ["nvidia/nccl/lib/libnccl.so.2", "torch/lib/librccl.so"];

pub struct LibraryFile {
    /// Absolute.
    pub path: PathBuf,
    family: &'static str,
    pub version: Option<[u32; 3]>,
    pub has_probes: bool,
}

/// From what the library prints with `NCCL_DEBUG=VERSION`.
fn version_in(bytes: &[u8], family: &str) -> Option<[u32; 3]> {
    let banner = format!("{family} version ");
    memmem::find_iter(bytes, &banner).find_map(|at| {
        let rest =
            String::from_utf8_lossy(&bytes[at + banner.len()..bytes.len().min(at + banner.len() + 24)]).into_owned();
        let mut numbers = rest.trim_start_matches([':', ' ']).splitn(4, |c: char| !c.is_ascii_digit()).map(str::parse);
        Some([numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?])
    })
}

impl LibraryFile {
    pub fn read(path: &Path) -> Result<LibraryFile> {
        let shown = path.display();
        ensure!(path.metadata().with_context(|| format!("can't read {shown}"))?.is_file(), "{shown} is not a file");
        // SAFETY: it is only read, and nobody rewrites a library in place while using it.
        let bytes = std::fs::File::open(path)
            .and_then(|file| unsafe { memmap2::Mmap::map(&file) })
            .with_context(|| format!("can't read {shown}"))?;
        let elf = ElfFile64::<Endianness>::parse(&bytes[..]).ok().filter(|elf| elf.kind() == ObjectKind::Dynamic);
        let elf = elf.ok_or_else(|| anyhow!("{shown} is not a shared library"))?;
        let has_api =
            elf.dynamic_symbols().any(|symbol| !symbol.is_undefined() && symbol.name() == Ok("ncclGetUniqueId"));
        ensure!(has_api, "{shown} is not NCCL or RCCL: it has no ncclGetUniqueId");
        // Most of the file is kernels.
        let text = elf
            .section_by_name(".rodata")
            .and_then(|section| object::ObjectSection::data(&section).ok())
            .unwrap_or(&bytes);
        let family = if version_in(text, "RCCL").is_some() { "RCCL" } else { "NCCL" };
        let has_probes = memmem::find(text, b"cclscope_get_api").is_some();
        Ok(LibraryFile { path: std::path::absolute(path)?, family, version: version_in(text, family), has_probes })
    }

    /// Otherwise it is RCCL.
    pub fn is_nccl(&self) -> bool {
        self.family == "NCCL"
    }

    pub fn name(&self) -> String {
        let version = self
            .version
            .map_or("of an unknown version".to_owned(), |[major, minor, patch]| format!("{major}.{minor}.{patch}"));
        format!("{} {version}", self.family)
    }

    /// A preloaded library that lacks what it needs would keep even the job's shell from starting.
    pub fn check_loads(&self) -> Result<()> {
        let ran = Command::new(std::env::current_exe()?).arg("--version").env("LD_PRELOAD", &self.path).output()?;
        let complaint = String::from_utf8_lossy(&ran.stderr);
        let cause =
            complaint.split_once("error while loading shared libraries: ").map_or(&*complaint, |(_, cause)| cause);
        ensure!(
            ran.status.success() && !complaint.contains("cannot be preloaded"),
            "{} doesn't load: {}",
            self.path.display(),
            cause.trim()
        );
        Ok(())
    }
}

fn lines_of(command: &mut Command) -> Vec<String> {
    let output = command.stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&output).lines().map(str::to_owned).collect()
}

/// Those that a job would get, each with who finds it.
pub fn search() -> Vec<(PathBuf, &'static str)> {
    let mut found = Vec::new();
    // The loader itself says where it finds a name, and in this mode runs nothing.
    for name in NAMES {
        let mut loader = Command::new(std::env::current_exe().unwrap_or_default());
        let listed = lines_of(loader.arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").env("LD_PRELOAD", name));
        let path = listed
            .iter()
            .find_map(|line| Some(line.trim().strip_prefix(name)?.strip_prefix(" => ")?.rsplit_once(" (")?.0));
        found.extend(path.map(|path| (PathBuf::from(path), "found by the loader")));
    }
    let folders = lines_of(Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]));
    for name in IN_SITE_PACKAGES {
        let path = folders.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.is_file());
        found.extend(path.map(|path| (path, "among python3's packages, where PyTorch takes it from")));
    }
    found.extend(
        Some(PathBuf::from("/opt/rocm/lib/librccl.so.1"))
            .filter(|path| path.is_file())
            .map(|path| (path, "in ROCm's folder")),
    );
    let mut seen = std::collections::HashSet::new();
    found.retain(|(path, _)| seen.insert(path.canonicalize().ok()));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_from_either_familys_banner() {
        assert_eq!(version_in(b"NCCL version %d\0NCCL version 2.30.7+cuda12.9\0", "NCCL"), Some([2, 30, 7]));
        assert_eq!(version_in(b"\0RCCL version : 2.21.5-HEAD", "RCCL"), Some([2, 21, 5]));
        assert_eq!(version_in(b"NCCL version 2.", "NCCL"), None);
    }
}
