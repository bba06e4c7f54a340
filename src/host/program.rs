//! The program that a job starts with.

use object::Endianness;
use object::elf::PT_INTERP;
use object::read::elf::{ElfFile64, ProgramHeader};
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// Why the loader puts no preloaded library into it, if that can be told from its file.
pub fn ignores_preload(command: &OsStr) -> Option<&'static str> {
    let in_path = || {
        std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(command)).find(|path| path.is_file())
    };
    let path = if command.as_encoded_bytes().contains(&b'/') { PathBuf::from(command) } else { in_path()? };
    let file = std::fs::File::open(path).ok()?;
    if file.metadata().ok()?.mode() & (libc::S_ISUID | libc::S_ISGID) != 0 {
        return Some("runs as another user or group");
    }
    // SAFETY: it is only read.
    let bytes = unsafe { memmap2::Mmap::map(&file) }.ok()?;
    let elf = ElfFile64::<Endianness>::parse(&bytes[..]).ok()?;
    let has_loader = elf.elf_program_headers().iter().any(|header| header.p_type(elf.endian()) == PT_INTERP);
    (!has_loader).then_some("is linked statically")
}
