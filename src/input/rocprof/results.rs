//! rocprofv3's JSON. Its tables of names come before its events, so a file that is cut short is read as far as it goes.

use super::events::{Agent, Events, Grid, Recorded, Stamp};
use crate::input::json::{Raw, Scanner};
use crate::input::parsed::Wanted;
use crate::input::text;
use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use std::path::Path;

const ROOT_KEY: &str = "rocprofiler-sdk-tool";

pub fn starts(bytes: &[u8]) -> bool {
    let json = text::as_str(bytes);
    let mut scanner = Scanner::new(&json, 0);
    scanner.open(b'{', b'}') == Some(true) && scanner.key() == Some(ROOT_KEY)
}

#[derive(Clone, Copy, Deserialize)]
struct Handle {
    handle: u64,
}

#[derive(Deserialize)]
struct FirstDimension {
    x: u32,
}

#[derive(Deserialize)]
struct Correlation {
    internal: u64,
}

#[derive(Deserialize)]
struct Dispatch {
    kernel_id: u64,
    agent_id: Option<Handle>,
    queue_id: Option<Handle>,
    workgroup_size: Option<FirstDimension>,
    grid_size: Option<FirstDimension>,
}

/// A kernel, a copy or a call.
#[derive(Deserialize)]
struct BufferRecord {
    start_timestamp: i64,
    end_timestamp: i64,
    kind: Option<usize>,
    operation: Option<usize>,
    thread_id: Option<u32>,
    correlation_id: Option<Correlation>,
    stream_id: Option<Handle>,
    dispatch_info: Option<Dispatch>,
    src_agent_id: Option<Handle>,
    dst_agent_id: Option<Handle>,
    bytes: Option<u64>,
}

/// The names of a kind of record, and of its operations.
#[derive(Default, Deserialize)]
struct RecordNames {
    kind: String,
    operations: Vec<String>,
}

/// What a process's records refer to by number.
#[derive(Default)]
struct Dictionary {
    kinds: Vec<RecordNames>,
    kernels: FxHashMap<u64, String>,
    /// The texts of ROCTx's ranges, by their correlation.
    messages: FxHashMap<u64, String>,
    agents: FxHashMap<u64, u32>,
}

struct ProcessReader {
    events: Events,
    names: Dictionary,
    damaged_records: usize,
    unnamed_kernels: usize,
}

pub fn read(path: &Path, wanted: Wanted) -> Result<Recorded> {
    let file = text::map(path)?;
    let json = text::as_str(&file.bytes);
    let mut readers = Vec::new();
    let mut outcome = read_processes(&json, path, wanted, &mut readers);
    // A bare NaN, as a statistic before the events may be, must not cost the events.
    if outcome.is_none() && ["NaN", "Infinity"].iter().any(|word| json.contains(word)) {
        readers.clear();
        outcome = read_processes(&text::finite(&json), path, wanted, &mut readers);
    }
    let mut recorded = Recorded::default();
    if outcome.is_none() {
        recorded.warnings.push("its JSON is cut short or damaged, and the events after that are missing".to_owned());
    }
    for reader in readers {
        recorded.warnings.extend(reader.warnings());
        recorded.add(reader.events, &path.to_string_lossy());
    }
    Ok(recorded)
}

/// None if the text is damaged. Then `readers` has what came before the damage.
fn read_processes(json: &str, path: &Path, wanted: Wanted, readers: &mut Vec<ProcessReader>) -> Option<()> {
    each_member(&mut Scanner::new(json, 0), |key, scanner| {
        if key != ROOT_KEY {
            return scanner.skip();
        }
        each_item(scanner, |scanner| {
            let events = Events::new(path, wanted);
            let mut reader =
                ProcessReader { events, names: Dictionary::default(), damaged_records: 0, unnamed_kernels: 0 };
            let outcome = reader.read(scanner);
            readers.push(reader);
            outcome
        })
    })
}

/// `visit` must take the member's value from the scanner. None if the text is damaged.
fn each_member<'a>(
    scanner: &mut Scanner<'a>,
    mut visit: impl FnMut(&'a str, &mut Scanner<'a>) -> Option<()>,
) -> Option<()> {
    let mut has_more = scanner.open(b'{', b'}')?;
    while has_more {
        visit(scanner.key()?, scanner)?;
        has_more = scanner.goes_on(b'}')?;
    }
    Some(())
}

fn each_item<'a>(scanner: &mut Scanner<'a>, mut visit: impl FnMut(&mut Scanner<'a>) -> Option<()>) -> Option<()> {
    let mut has_more = scanner.open(b'[', b']')?;
    while has_more {
        visit(scanner)?;
        has_more = scanner.goes_on(b']')?;
    }
    Some(())
}

fn text_in(object: Raw, key: &str) -> Option<String> {
    object.member(key)?.text().map(String::from).filter(|text| !text.is_empty())
}

fn number_in<T: std::str::FromStr>(object: Raw, key: &str) -> Option<T> {
    object.member(key)?.0.parse().ok()
}

impl ProcessReader {
    fn read(&mut self, scanner: &mut Scanner) -> Option<()> {
        // A tool that sorts the keys puts the events before their names.
        let mut early_records = None;
        let mut has_kernel_names = false;
        let mut has_other_names = false;
        each_member(scanner, |key, scanner| {
            match key {
                "buffer_records" if has_kernel_names && has_other_names => return self.read_records(scanner),
                "buffer_records" => early_records = Some(scanner.value()?),
                "metadata" => self.add_metadata(scanner.value()?),
                "agents" => self.add_agents(scanner.value()?),
                "strings" => self.add_strings(scanner.value()?),
                "kernel_symbols" => self.add_kernel_names(scanner.value()?),
                _ => scanner.skip()?,
            }
            has_kernel_names |= key == "kernel_symbols";
            has_other_names |= key == "strings";
            Some(())
        })?;
        early_records.map_or(Some(()), |records| self.read_records(&mut Scanner::new(records.0, 0)))
    }

    fn add_metadata(&mut self, metadata: Raw) {
        self.events.process.pid = number_in(metadata, "pid");
        self.events.process.host = metadata.member("node").and_then(|node| text_in(node, "hostname"));
    }

    fn add_agents(&mut self, agents: Raw) {
        for (agent, place) in agents.items().zip(0..) {
            let number = number_in(agent, "node_id").unwrap_or(place);
            self.names.agents.extend(agent.member("id").and_then(|id| number_in(id, "handle")).zip(Some(number)));
            self.events.name_agent(
                number,
                number_in(agent, "gpu_index"),
                &text_in(agent, "product_name").unwrap_or_default(),
            );
        }
    }

    fn add_strings(&mut self, strings: Raw) {
        for kind in strings.member("buffer_records").unwrap_or_default().items() {
            self.names.kinds.push(serde_json::from_str(kind.0).unwrap_or_default());
        }
        for message in strings.member("marker_api").unwrap_or_default().items() {
            self.names.messages.extend(number_in(message, "key").zip(text_in(message, "value")));
        }
    }

    fn add_kernel_names(&mut self, symbols: Raw) {
        for symbol in symbols.items() {
            // The formatted name has lost its namespaces with `--truncate-kernels`.
            let keys = ["demangled_kernel_name", "formatted_kernel_name", "kernel_name"];
            let name = keys.iter().find_map(|key| text_in(symbol, key));
            self.names.kernels.extend(number_in(symbol, "kernel_id").zip(name));
        }
    }

    fn read_records(&mut self, scanner: &mut Scanner) -> Option<()> {
        each_member(scanner, |list, scanner| {
            if !["kernel_dispatch", "memory_copy", "hip_api", "hsa_api", "rccl_api", "marker_api"].contains(&list) {
                return scanner.skip();
            }
            each_item(scanner, |scanner| {
                match serde_json::from_str(scanner.value()?.0) {
                    Ok(record) => self.add_record(list, record),
                    Err(_) => self.damaged_records += 1,
                }
                Some(())
            })
        })
    }

    fn add_record(&mut self, list: &str, record: BufferRecord) {
        let names = &self.names;
        let correlation = record.correlation_id.map(|id| id.internal);
        let stamp = Stamp { start: Some(record.start_timestamp), end: Some(record.end_timestamp), correlation };
        let kind = record.kind.and_then(|kind| names.kinds.get(kind));
        let function = kind.zip(record.operation).and_then(|(kind, operation)| kind.operations.get(operation));
        let function = function.map_or(list, String::as_str);
        if let Some(dispatch) = record.dispatch_info {
            let name = names.kernels.get(&dispatch.kernel_id);
            self.unnamed_kernels += usize::from(name.is_none());
            let agent = names.agent(dispatch.agent_id, record.stream_id.or(dispatch.queue_id));
            let threads_in_block = dispatch.workgroup_size.map(|size| size.x);
            let grid = Grid { threads: dispatch.grid_size.map(|size| size.x), threads_in_block };
            self.events.add_kernel(name.map_or("unnamed kernel", String::as_str), stamp, agent, grid);
        } else if list == "memory_copy" {
            let target = names.agent(record.dst_agent_id, None).number;
            self.events.add_copy(
                function,
                stamp,
                names.agent(record.src_agent_id, record.stream_id),
                target,
                record.bytes,
            );
        } else {
            let message = correlation.and_then(|id| names.messages.get(&id)).filter(|_| list == "marker_api");
            let domain = kind.map_or("", |kind| &kind.kind);
            self.events.add_call(domain, message.map_or(function, String::as_str), record.thread_id, stamp);
        }
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.damaged_records > 0 {
            warnings.push(format!("{} of its records are damaged, and are left out", self.damaged_records));
        }
        if self.unnamed_kernels > 0 {
            let effect = "so they count as compute even if they communicate";
            warnings.push(format!("kernel_symbols lacks the names of {} kernels, {effect}", self.unnamed_kernels));
        }
        warnings
    }
}

impl Dictionary {
    fn agent(&self, agent: Option<Handle>, stream: Option<Handle>) -> Agent {
        Agent {
            number: agent.map(|agent| self.agents.get(&agent.handle).copied().unwrap_or(agent.handle as u32)),
            stream: stream.and_then(|stream| stream.handle.try_into().ok()),
        }
    }
}
