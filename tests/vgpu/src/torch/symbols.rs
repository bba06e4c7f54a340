//! Names the function at an address in one of PyTorch's libraries.
//!
//! A kernel is registered under the name of its device code. The name of its stub on the host says more: it has the
//! signature and the captures of each lambda. That name is only in the file's symbol table, which is not loaded.

use libc::{Elf64_Ehdr, Elf64_Shdr, Elf64_Sym};
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

const SECTION_SYMBOL_TABLE: u32 = 2;
/// No symbol is longer.
const LONGEST_NAME: usize = 1 << 16;

/// By the address at which the library is loaded.
static TABLES: Mutex<BTreeMap<usize, Table>> = Mutex::new(BTreeMap::new());

struct Table {
    file: File,
    /// Where in the file the name of each address is.
    names: HashMap<u64, u64>,
}

/// `None` if the address is in another library.
pub fn name(address: usize) -> Option<String> {
    // SAFETY: `Dl_info` is plain data, and its file name is a C string once `dladdr` has succeeded.
    let (base, path) = unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address as *const _, &mut library) == 0 {
            return None;
        }
        (library.dli_fbase as usize, CStr::from_ptr(library.dli_fname).to_string_lossy())
    };
    if !path.contains("/libtorch_") {
        return None;
    }
    let mut tables = TABLES.lock().unwrap();
    let read = || Table::read(&path).unwrap_or_else(|| lacks!("can't read the symbols of {path}"));
    let name = tables.entry(base).or_insert_with(read).name((address - base) as u64);
    Some(name.unwrap_or_else(|| lacks!("{path} has no symbol for a kernel")))
}

impl Table {
    fn read(path: &str) -> Option<Table> {
        let file = File::open(path).ok()?;
        let header = records::<Elf64_Ehdr>(&file, 0, 1)?[0];
        let sections = records::<Elf64_Shdr>(&file, header.e_shoff, header.e_shnum.into())?;
        let table = sections.iter().find(|section| section.sh_type == SECTION_SYMBOL_TABLE)?;
        let strings = sections[table.sh_link as usize].sh_offset;
        let mut names = HashMap::new();
        for symbol in records::<Elf64_Sym>(&file, table.sh_offset, (table.sh_size / table.sh_entsize) as usize)? {
            names.insert(symbol.st_value, strings + u64::from(symbol.st_name));
        }
        Some(Table { file, names })
    }

    fn name(&self, address: u64) -> Option<String> {
        let mut bytes = vec![0; LONGEST_NAME];
        let length = self.file.read_at(&mut bytes, *self.names.get(&address)?).ok()?;
        Some(demangle(CStr::from_bytes_until_nul(&bytes[..length]).ok()?))
    }
}

/// `T` is one of ELF's structs.
fn records<T: Copy>(file: &File, offset: u64, count: usize) -> Option<Vec<T>> {
    let mut bytes = vec![0u8; count * size_of::<T>()];
    file.read_exact_at(&mut bytes, offset).ok()?;
    // SAFETY: each chunk has the size of a `T`, and any bytes are a valid one.
    Some(bytes.chunks(size_of::<T>()).map(|record| unsafe { record.as_ptr().cast::<T>().read_unaligned() }).collect())
}

fn demangle(mangled: &CStr) -> String {
    type Demangle = unsafe extern "C" fn(*const c_char, usize, usize, usize) -> *mut c_char;
    // SAFETY: PyTorch has loaded libstdc++, whose function has this signature and returns null or a string to free.
    unsafe {
        let library = libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY);
        let function: Demangle = std::mem::transmute(libc::dlsym(library, c"__cxa_demangle".as_ptr()));
        let plain = function(mangled.as_ptr(), 0, 0, 0);
        let name = if plain.is_null() { mangled } else { CStr::from_ptr(plain) }.to_string_lossy().into_owned();
        libc::free(plain.cast());
        name
    }
}
