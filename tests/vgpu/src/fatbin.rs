//! Finds the PTX in the container that nvcc embeds in a binary.

#[repr(C)]
pub struct Wrapper {
    magic: u32,
    version: u32,
    fatbin: *const Header,
    /// In version 2, which relocatable device code has: the containers of the linked objects, then null.
    objects: *const *const Header,
}

#[repr(C)]
struct Header {
    magic: u32,
    version: u16,
    size: u16,
    entries_size: u64,
}

#[repr(C)]
struct Entry {
    kind: u16,
    _version: u16,
    size: u32,
    padded_payload_size: u64,
    compressed_size: u32,
    _options: [u32; 2],
    architecture: u32,
    _name: [u32; 2],
    flags: u64,
    _reserved: u64,
    plain_size: u64,
}

const KIND_PTX: u16 = 1;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
/// PTX for newer cards is of no use on what claims to be an A100.
const ARCHITECTURE: u32 = 80;

/// The PTX of each object file.
pub unsafe fn units(wrapper: &Wrapper) -> Vec<String> {
    // SAFETY: nvcc laid out the wrapper, and all that it points to, in the binary's read-only data.
    unsafe {
        if wrapper.version == 1 {
            return ptx(wrapper.fatbin).into_iter().collect();
        }
        let objects = (0..).map(|index| *wrapper.objects.add(index)).take_while(|object| !object.is_null());
        objects.filter_map(|object| ptx(object)).collect()
    }
}

unsafe fn ptx(header: *const Header) -> Option<String> {
    // SAFETY: as in `units`; the sizes in each header say where the next one is.
    unsafe {
        let mut next = header.cast::<u8>().add((*header).size.into());
        let end = next.add((*header).entries_size as usize);
        while next < end {
            let entry = next.cast::<Entry>().read_unaligned();
            let payload = std::slice::from_raw_parts(next.add(entry.size as usize), entry.padded_payload_size as usize);
            if entry.kind == KIND_PTX && entry.architecture <= ARCHITECTURE {
                return Some(decompress(&entry, payload));
            }
            next = payload.as_ptr_range().end;
        }
        None
    }
}

fn decompress(entry: &Entry, payload: &[u8]) -> String {
    let text = if entry.flags & FLAG_ZSTD != 0 {
        lacks!("PTX compressed with zstd: build with nvcc --compress-mode=speed")
    } else if entry.flags & FLAG_LZ4 != 0 {
        lz4_flex::block::decompress(&payload[..entry.compressed_size as usize], entry.plain_size as usize)
            .unwrap_or_else(|error| lacks!("can't decompress PTX: {error}"))
    } else {
        payload.to_vec()
    };
    String::from_utf8(text).unwrap_or_else(|_| lacks!("PTX that is not UTF-8"))
}
