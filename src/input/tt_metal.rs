//! The op profiles of Tenstorrent's tt-metal: a CSV row for each operation on each device.

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use super::loose::{LooseLane, LooseSpan};
use super::parsed::{self, Parsed};
use super::words::{self, letters};
use super::{kernels, pickle, text};
use crate::model::{Activity, CommIndex, Entry, Interval, Kind, LocalTime, Nanos, Op, Rank, Series, Shows, intern, op};
use anyhow::{Context, Result, anyhow};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub const FORMAT: Format =
    Format { name: "a tt-metal profile", recognises, open, runs: Runs::ByFile { place: |_| None, origin } };

const DURATION: &str = "DEVICE KERNEL DURATION [ns]";
/// A spreadsheet may have put lines above the header, which is looked for in so many lines.
const HEADER_LINES: usize = 40;
/// A larger number is damage. These two limits keep sums of times from overflowing.
const LARGEST_NUMBER: f64 = 1e16;
const LATEST_START: Nanos = 1 << 60;
const TILE_ELEMENTS: u64 = 1024;

fn recognises(file: &Candidate) -> Result<bool> {
    let is_json_or_pickle = matches!(file.first_byte()?, None | Some(b'{' | pickle::FIRST_BYTE));
    Ok(!is_json_or_pickle && find_header(file.head()?).is_some())
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    let shows = Shows { every_operation: true, waits_for_device: true, mesh_axes: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |_| {
        let mut parsed = Parsed { has_own_clock: true, ..Parsed::default() };
        let mut profiles = OpProfiles::default();
        parsed.read_each(&files, |parsed, path, bytes| profiles.add_file(path, bytes, parsed));
        Ok(parsed)
    }))
}

/// A run numbers its operations on each device, so the parts of one profile have no row in common.
fn origin(path: &Path) -> Result<Origin> {
    let bytes = text::read(path, None)?.bytes;
    let CsvFile { columns, records } = CsvFile::new(&bytes)?;
    let mut places = BTreeSet::new();
    for record in records {
        let row = CsvRow { columns: &columns, record: record? };
        if let Ok(Some(numbers)) = row.numbers() {
            places.insert(format!("{} {:?}", numbers.rank, row.number("GLOBAL CALL COUNT").unwrap_or(None)));
        }
    }
    Ok(Origin { places: Vec::from_iter(places), ..Origin::default() })
}

struct CsvFile<'a> {
    /// By the letters of their names.
    columns: FxHashMap<String, usize>,
    records: csv::ByteRecordsIntoIter<&'a [u8]>,
}

impl CsvFile<'_> {
    fn new(bytes: &[u8]) -> Result<CsvFile<'_>> {
        let CsvHeader { start, delimiter } = find_header(bytes).context("it has no header")?;
        let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(&bytes[start..]);
        let columns =
            reader.byte_headers()?.iter().map(|name| letters(&String::from_utf8_lossy(name))).zip(0..).collect();
        Ok(CsvFile { columns, records: reader.into_byte_records() })
    }
}

struct CsvHeader {
    /// Where its line starts in the file.
    start: usize,
    delimiter: u8,
}

fn find_header(bytes: &[u8]) -> Option<CsvHeader> {
    let mut start = 0;
    for line in bytes.split_inclusive(|byte| b"\r\n".contains(byte)).take(HEADER_LINES) {
        let names = letters(&String::from_utf8_lossy(line));
        if names.contains("opcode") && names.contains("devicekernelduration") {
            let delimiter = *b",;\t|".iter().max_by_key(|&&mark| memchr::memchr_iter(mark, line).count())?;
            return Some(CsvHeader { start, delimiter });
        }
        start += line.len();
    }
    None
}

/// The devices' cycle counters start apart, and a spreadsheet rounds them, so times are added up from durations and
/// gaps. A later part of a profile goes on where the earlier parts ended.
#[derive(Default)]
struct OpProfiles {
    /// For each device, the latest end of a kernel in any file, and the end of its previous kernel in this file.
    latest_ends: FxHashMap<Rank, LocalTime>,
    previous_ends: FxHashMap<Rank, LocalTime>,
    operation_counts: FxHashMap<(Rank, CommIndex), u64>,
}

/// The numbers of a row that ran on a device.
struct RowNumbers {
    rank: Rank,
    duration: Nanos,
    gap: Option<Nanos>,
    host_duration: Option<Nanos>,
}

/// Such a row, on its device's time line.
struct DeviceKernel {
    rank: Rank,
    interval: Interval<LocalTime>,
    /// Since the device's previous kernel.
    gap: Option<Nanos>,
    host_duration: Option<Nanos>,
}

impl OpProfiles {
    fn add_file(&mut self, path: &Path, bytes: &[u8], parsed: &mut Parsed) -> Result<()> {
        let CsvFile { columns, records } = CsvFile::new(bytes)?;
        self.previous_ends.clear();
        let mut damage = Vec::new();
        let mut records = records.flatten().peekable();
        while let Some(record) = records.next() {
            let row = CsvRow { columns: &columns, record };
            if records.peek().is_none() && row.record.len() < columns.len() && !bytes.ends_with(b"\n") {
                parsed.warnings.add(format!("{}: its last row is cut short, and is left out", path.display()));
                break;
            }
            match row.numbers() {
                Ok(Some(numbers)) => self.add_row(&row, &numbers, parsed),
                Ok(None) => {}
                Err(cause) => {
                    self.skip_number(&row, parsed);
                    damage.push(cause);
                }
            }
        }
        if self.previous_ends.is_empty() {
            return Err(damage.into_iter().next().unwrap_or_else(|| anyhow!("no row has a {DURATION}")));
        }
        if let Some((first, others)) = damage.split_first() {
            let more = if others.is_empty() { String::new() } else { format!(", as are {} more", others.len()) };
            parsed.warnings.add(format!("{}: {first:#}, so the row is left out{more}", path.display()));
        }
        Ok(())
    }

    /// An operation that is left out keeps its number, so that the device's later ones still match those of the others.
    fn skip_number(&mut self, row: &CsvRow, parsed: &mut Parsed) {
        let name = row.text("OP CODE");
        if let Ok(rank) = row.rank()
            && communicates(&name)
            && words::op(&name) != op::UNKNOWN
        {
            *self.operation_counts.entry((rank, parsed.comms.named(&row.comm_name()))).or_default() += 1;
        }
    }

    fn add_row(&mut self, row: &CsvRow, numbers: &RowNumbers, parsed: &mut Parsed) {
        let name = row.text("OP CODE");
        let kernel = self.place(numbers);
        let communicates = communicates(&name);
        let activity = Some(if communicates { Activity::Communication } else { Activity::Compute });
        let span = LooseSpan {
            name: name.as_str().into(),
            interval: kernel.interval,
            activity,
            launched_at: None,
            arguments: None,
        };
        let device = parsed.rank(kernel.rank);
        device.info.device.get_or_insert_with(|| format!("device {}", kernel.rank));
        device.spans.add(LooseLane::Gpu("device".to_owned()), span);

        let op = words::op(&name);
        if communicates && op != op::UNKNOWN {
            self.add_operation(row, op, &kernel, parsed);
        }
    }

    /// Puts a row's kernel after its device's previous kernel.
    fn place(&mut self, numbers: &RowNumbers) -> DeviceKernel {
        let RowNumbers { rank, duration, host_duration, .. } = *numbers;
        let latest_end = self.latest_ends.entry(rank).or_default();
        let previous_end = self.previous_ends.get(&rank).copied();
        let gap = numbers.gap.filter(|_| previous_end.is_some());
        let start = previous_end.unwrap_or(*latest_end) + gap.unwrap_or(0);
        let start = LocalTime(start.0.clamp(0, LATEST_START));
        let end = start + duration;
        *latest_end = end.max(*latest_end);
        self.previous_ends.insert(rank, end);
        DeviceKernel { rank, interval: Interval::new(start, end), gap, host_duration }
    }

    fn add_operation(&mut self, row: &CsvRow, op: Op, kernel: &DeviceKernel, parsed: &mut Parsed) {
        let comm = parsed.comms.named(&row.comm_name());
        let info = &mut parsed.comms[comm];
        info.size = row.attribute("ring_size").and_then(|size| size.parse().ok()).or(info.size);
        // Each row of a mesh runs the operation on its own, and the profile doesn't say which device is in which row.
        info.is_mixed = true;
        info.members.insert(kernel.rank);

        let kind = Kind {
            series: Series { comm, pair: None, op: None },
            op,
            bytes: row.tensor_bytes(if op == op::ALL_GATHER { "OUTPUT_0" } else { "INPUT_0" }),
            datatype: word(&row.text("INPUT_0_DATATYPE").to_lowercase()),
            algorithm: word(&row.algorithm()),
            links: row.attribute("num_links").and_then(|links| links.parse().ok()),
            duration: Some(kernel.interval.nanos()),
            gap: kernel.gap,
            ..Kind::default()
        };
        let start = kernel.interval.start;
        let call = kernel.host_duration.map(|nanos| Interval::new(start, start + nanos.max(0)));
        let count = self.operation_counts.entry((kernel.rank, comm)).or_default();
        parsed.entries.push(Entry { call, ..Entry::new(kernel.rank, Some(*count), kind) });
        *count += 1;
    }
}

fn communicates(name: &str) -> bool {
    kernels::collective_in(name).is_some() || name.contains("RingJoint") || name.contains("AllBroadcast")
}

fn word(text: &str) -> Option<&'static str> {
    (!text.is_empty()).then(|| intern(text))
}

struct CsvRow<'a> {
    /// By the letters of their names.
    columns: &'a FxHashMap<String, usize>,
    record: csv::ByteRecord,
}

impl CsvRow<'_> {
    fn text(&self, column: &str) -> String {
        let cell = self.columns.get(&letters(column)).and_then(|&index| self.record.get(index));
        String::from_utf8_lossy(cell.unwrap_or_default()).trim().to_owned()
    }

    /// None for a row that has no time on a device: a signpost, an operation on the host, a header or a total.
    fn numbers(&self) -> Result<Option<RowNumbers>> {
        if ["", "opcode", "total", "sum"].contains(&letters(&self.text("OP CODE")).as_str()) {
            return Ok(None);
        }
        let Some(duration @ 0..) = self.number(DURATION)? else { return Ok(None) };
        Ok(Some(RowNumbers {
            rank: self.rank()?,
            duration,
            gap: self.number("OP TO OP LATENCY [ns]")?,
            host_duration: self.number("HOST DURATION [ns]")?,
        }))
    }

    fn rank(&self) -> Result<Rank> {
        let device = self.number("DEVICE ID")?.unwrap_or(0);
        Ok(Rank(u32::try_from(device).context("a DEVICE ID is out of range")?))
    }

    fn number(&self, column: &str) -> Result<Option<i64>> {
        let cell = self.text(column);
        if cell.is_empty() || cell == "-" {
            return Ok(None);
        }
        let line = self.record.position().map_or(0, csv::Position::line);
        spreadsheet_number(&cell).map(Some).with_context(|| format!("row {line}: {column} is {cell:?}, not a number"))
    }

    /// The attributes are written as a Python dict of strings, whose quotes and spaces a spreadsheet may have changed.
    fn attribute(&self, name: &str) -> Option<String> {
        let attributes = self.text("ATTRIBUTES").replace(['‘', '’'], "'").replace(char::is_whitespace, " ");
        let (_, rest) = attributes.split_once(&format!("'{name}': '"))?;
        rest.split('\'').next().map(str::to_owned)
    }

    fn comm_name(&self) -> String {
        match self.attribute("cluster_axis") {
            Some(axis) if axis.parse::<u32>().is_ok() => format!("axis {axis}"),
            _ => "mesh".to_owned(),
        }
    }

    /// Such as `Ring async`.
    fn algorithm(&self) -> String {
        let topology = self.attribute("topology");
        let mut words = Vec::from_iter(topology.as_deref().and_then(|path| path.rsplit("::").next()));
        if self.text("OP CODE").contains("Async") {
            words.push("async");
        }
        words.join(" ")
    }

    /// The logical size of a tensor such as `INPUT_0`.
    fn tensor_bytes(&self, tensor: &str) -> Option<u64> {
        let mut product = tile_bytes(&self.text(&format!("{tensor}_DATATYPE")))?;
        for axis in ["W", "Z", "Y", "X"] {
            product = product.checked_mul(self.logical_length(tensor, axis)?)?;
        }
        Some(product / TILE_ELEMENTS)
    }

    /// Newer profiles write the padded length with the logical one, as in `32[1]`.
    fn logical_length(&self, tensor: &str, axis: &str) -> Option<u64> {
        let mut cell = self.text(&format!("{tensor}_{axis}_PAD[LOGICAL]"));
        if cell.is_empty() {
            cell = self.text(&format!("{tensor}_{axis}"));
        }
        let logical = cell.trim_end_matches(']').rsplit('[').next()?;
        u64::try_from(spreadsheet_number(logical)?).ok()
    }
}

/// The block formats have an exponent for each 16 elements.
fn tile_bytes(datatype: &str) -> Option<u64> {
    match datatype.to_uppercase().as_str() {
        "BFLOAT4_B" => Some(576),
        "BFLOAT8_B" => Some(1088),
        "UINT8" => Some(1024),
        "BFLOAT16" | "UINT16" => Some(2048),
        "FLOAT32" | "UINT32" | "INT32" => Some(4096),
        _ => None,
    }
}

/// A whole number, also as a spreadsheet writes it: grouped in thousands, with a fraction of zero, or with an exponent.
fn spreadsheet_number(cell: &str) -> Option<i64> {
    let digits: String = cell.chars().filter(|c| !c.is_whitespace() && *c != '\'').collect();
    let groups: Vec<&str> = digits.split([',', '.']).collect();
    let is_grouped = groups.len() > 1 && groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
    let plain = if is_grouped { groups.concat() } else { digits.replace(',', ".") };
    let number: f64 = plain.parse().ok()?;
    (number.abs() < LARGEST_NUMBER).then_some(number.round() as i64)
}
