//! The arguments that NCCL attaches to its NVTX ranges, which an export has as JSON or as blobs.

use crate::input::json::Raw;
use crate::input::sqlite::Database;
use anyhow::Result;
use rustc_hash::FxHashMap;

/// The values that matter, under the names of NCCL's own ranges and under those of `nsys profile --trace=nccl`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Payload {
    pub comm: Option<u64>,
    pub comm_size: Option<u64>,
    pub rank: Option<u64>,
    pub device: Option<u64>,
    pub message_bytes: Option<u64>,
    pub peer: Option<u64>,
    pub count: Option<u64>,
    pub seq: Option<u64>,
    /// Equal for a call and for the range in which NCCL scheduled it.
    pub call_id: Option<u64>,
    /// These three are ids in the table of strings.
    pub datatype: Option<u64>,
    pub algorithm: Option<u64>,
    pub protocol: Option<u64>,
}

impl Payload {
    fn set(&mut self, key: &str, value: u64) {
        let field = match key {
            "NCCL communicator ID" | "Hash" => &mut self.comm,
            "No. of ranks" | "No. of devices" | "NumRanks" => &mut self.comm_size,
            "Rank" => &mut self.rank,
            "CUDA device" => &mut self.device,
            "Message size [bytes]" => &mut self.message_bytes,
            "Peer rank" | "Peer" => &mut self.peer,
            "Count" => &mut self.count,
            "SeqNumber" => &mut self.seq,
            "ApiId" => &mut self.call_id,
            "Datatype" => &mut self.datatype,
            "Algorithm" => &mut self.algorithm,
            "Protocol" => &mut self.protocol,
            _ => return,
        };
        *field = Some(value);
    }

    /// An object, or a list of objects.
    pub fn from_json(json: &str) -> Payload {
        let mut payload = Payload::default();
        let whole = Raw(json.trim());
        let objects = if whole.0.starts_with('[') { whole.items().collect() } else { vec![whole] };
        for (key, value) in objects.into_iter().flat_map(Raw::members) {
            // A hash has 64 bits, and must not pass through a float.
            if let Ok(number) = value.unquoted().parse() {
                payload.set(key, number);
            }
        }
        payload
    }
}

struct SchemaEntry {
    name: String,
    offset: usize,
    bytes: usize,
}

/// The layouts of blobs, by their ids.
#[derive(Default)]
pub struct Schemas(FxHashMap<SchemaKey, FxHashMap<i64, SchemaEntry>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SchemaKey {
    domain: i64,
    schema: u64,
}

impl Schemas {
    /// Each process lists its schemas again, so an entry is kept by its index.
    pub fn read(&mut self, database: &Database) -> Result<()> {
        let columns = ["domainId", "schemaId", "idx", "type", "name", "offset"];
        database.each_row(
            "NVTX_PAYLOAD_SCHEMA_ENTRIES",
            columns,
            |[domain, schema, index, entry_type, name, offset]| {
                if let (Some(domain), Some(schema), Some(index)) = (domain.number(), schema.number(), index.number())
                && let Some(bytes) = entry_type.number().and_then(integer_bytes)
                // A null offset is 0, which only the first entry can have.
                && let Some(offset) = offset.number().or((index == 0).then_some(0))
                && let Some(name) = name.text()
                {
                    let entry = SchemaEntry { name: name.into_owned(), offset, bytes };
                    self.0.entry(SchemaKey { domain, schema }).or_default().insert(index, entry);
                }
            },
        )
    }

    /// A blob starts with the number of its parts, and then has the schema, the size and the offset of each. All of
    /// those have 64 bits. The first part's offset ends the list.
    pub fn decode(&self, domain: i64, blob: &[u8]) -> Payload {
        const WORD: usize = 8;
        let mut payload = Payload::default();
        let header_end = integer(blob, 3 * WORD, WORD).unwrap_or(0) as usize;
        for header in blob.get(WORD..header_end).unwrap_or_default().chunks_exact(3 * WORD) {
            let [schema, size, offset] = [0, WORD, 2 * WORD].map(|at| integer(header, at, WORD).unwrap_or(0));
            let part = slice(blob, offset as usize, size as usize).unwrap_or_default();
            for entry in self.0.get(&SchemaKey { domain, schema }).into_iter().flat_map(FxHashMap::values) {
                if let Some(value) = integer(part, entry.offset, entry.bytes) {
                    payload.set(&entry.name, value);
                }
            }
        }
        payload
    }
}

/// The size of an `NVTX_PAYLOAD_ENTRY_TYPE_*` that is an integer, or the handle of a registered string.
fn integer_bytes(entry_type: i64) -> Option<usize> {
    match entry_type {
        1 | 2 | 11 | 12 => Some(1),
        3 | 4 | 13 | 14 => Some(2),
        5 | 6 | 15 | 16 => Some(4),
        7..=10 | 17 | 18 | 22 | 80 => Some(8),
        _ => None,
    }
}

fn slice(bytes: &[u8], offset: usize, size: usize) -> Option<&[u8]> {
    bytes.get(offset..)?.get(..size)
}

/// A little-endian integer of up to 8 bytes.
fn integer(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    Some(slice(bytes, offset, size)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugins_pair_of_objects_is_one_payload() {
        let payload =
            Payload::from_json(r#"[{"Count": 10, "Stream": "0x0"}, {"Hash": 17375808098319191535, "Rank": 1}]"#);
        let expected = Payload { count: Some(10), comm: Some(0xf123456789abcdef), rank: Some(1), ..Payload::default() };
        assert_eq!(payload, expected);
    }

    #[test]
    fn a_blob_has_several_parts_and_may_be_cut() {
        let mut schemas = Schemas::default();
        for (schema, name) in [(7, "Count"), (9, "Rank")] {
            let entry = SchemaEntry { name: name.to_owned(), offset: 0, bytes: 4 };
            schemas.0.entry(SchemaKey { domain: 1, schema }).or_default().insert(0, entry);
        }
        let blob = [2_u64, 7, 8, 56, 9, 8, 64, 1000, 3].map(u64::to_le_bytes).concat();
        assert_eq!(schemas.decode(1, &blob), Payload { count: Some(1000), rank: Some(3), ..Payload::default() });
        assert_eq!(schemas.decode(1, &blob[..66]), Payload { count: Some(1000), ..Payload::default() });
        assert_eq!(schemas.decode(1, &blob[..20]), Payload::default());
    }
}
