//! rocprofv3's CSV: for each process, a file of kernels, one of copies, one of agents, and one for each kind of call.

use super::events::{Agent, Events, Grid, Recorded, Stamp};
use crate::input::compression::plain_name;
use crate::input::parsed::Wanted;
use crate::input::scratch::shown;
use crate::input::text;
use crate::input::words::letters;
use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A spreadsheet may have put lines above the header, which is looked for in so many lines.
const HEADER_LINES: usize = 40;
/// A header has under 1,000 bytes, and a longer line needn't be looked at.
const LONGEST_HEADER: usize = 4 << 10;
/// A process has begun to communicate within so many bytes of its kernels, which are some 10,000.
const SAMPLE_BYTES: u64 = 4 << 20;
/// A process's files have names that differ only from one of these words on.
const NAME_ENDINGS: [&str; 8] =
    ["kernel_trace", "memory_copy", "agent_info", "rccl_", "hip_", "hsa_", "marker_", "regions_trace"];

#[derive(Clone, Copy, PartialEq)]
pub enum Sheet {
    Kernels,
    Copies,
    Calls,
    Agents,
}

pub struct SheetHeader {
    pub sheet: Sheet,
    /// Where its line starts in the file.
    start: usize,
    delimiter: u8,
}

fn sheet_with(columns: &[String]) -> Option<Sheet> {
    let has = |names: &[&str]| names.iter().all(|&name| columns.iter().any(|column| column == name));
    if has(&["nodeid", "agenttype", "simdcount"]) {
        Some(Sheet::Agents)
    } else if !has(&["starttimestamp", "endtimestamp"]) || has(&["countername"]) {
        None
    } else if has(&["kernelname", "agentid"]) {
        Some(Sheet::Kernels)
    } else if has(&["direction", "sourceagentid"]) {
        Some(Sheet::Copies)
    } else {
        has(&["function", "threadid"]).then_some(Sheet::Calls)
    }
}

pub fn find_header(bytes: &[u8]) -> Option<SheetHeader> {
    let mut start = 0;
    for line in bytes.split_inclusive(|byte| b"\r\n".contains(byte)).take(HEADER_LINES) {
        if line.len() > LONGEST_HEADER {
            return None;
        }
        let delimiter = *b",;\t|".iter().max_by_key(|&&mark| memchr::memchr_iter(mark, line).count())?;
        let columns = Vec::from_iter(line.split(|&byte| byte == delimiter).map(|name| letters(&text::as_str(name))));
        if let Some(sheet) = sheet_with(&columns) {
            return Some(SheetHeader { sheet, start, delimiter });
        }
        start += line.len();
    }
    None
}

/// What the names of one process's files have in common, such as `4711_`.
fn name_prefix(path: &Path) -> String {
    let mut name = plain_name(path).to_string_lossy().into_owned();
    let lower_case = name.to_ascii_lowercase();
    name.truncate(NAME_ENDINGS.iter().filter_map(|ending| lower_case.rfind(ending)).max().unwrap_or(name.len()));
    name
}

/// Equal for the files of one process.
pub fn process_prefix(path: &Path) -> PathBuf {
    shown(path).with_file_name(name_prefix(path) + ".csv")
}

/// The first kernels of the process that a file belongs to, on a clock that is named after its host if that can be told.
pub fn sample_of_process(path: &Path, wanted: Wanted) -> Result<Recorded> {
    let prefix = name_prefix(path);
    let sibling = |ending: &str| {
        let names = ["", ".gz", ".zst"].map(|compression| format!("{prefix}{ending}{compression}"));
        names.into_iter().map(|name| path.with_file_name(name)).find(|sibling| sibling.exists())
    };
    let mut reader = SheetReader::new(wanted);
    reader.add_file(sibling("kernel_trace.csv").as_deref().unwrap_or(path), Some(SAMPLE_BYTES))?;
    if let Some(agents) = sibling("agent_info.csv") {
        reader.add_file(&agents, None)?;
    }
    // By default rocprofv3 writes HOST/PID_kernel_trace.csv.
    let has_default_name = prefix.trim_end_matches('_').parse::<u32>().is_ok();
    let folder = path.parent().and_then(Path::file_name).filter(|_| has_default_name).unwrap_or_default();
    Ok(reader.finish(Path::new(folder)))
}

/// Where a sheet has the columns that matter.
struct ColumnPlaces(Vec<String>);

impl ColumnPlaces {
    /// A column may have several names, as in `new|old`.
    fn find(&self, names: &str) -> Column {
        let place = names.split('|').find_map(|name| self.0.iter().position(|column| *column == letters(name)));
        Column(place)
    }
}

#[derive(Clone, Copy)]
struct Column(Option<usize>);

impl Column {
    fn text(self, record: &ByteRecord) -> Cow<'_, str> {
        text::as_str(self.0.and_then(|place| record.get(place)).unwrap_or_default().trim_ascii())
    }

    /// The whole number that a cell ends in, as `Agent 2` does. A spreadsheet may have grouped its digits, or have added
    /// a fraction of zeros.
    fn number<T: std::str::FromStr>(self, record: &ByteRecord) -> Option<T> {
        let cell = self.text(record);
        cell.parse().ok().or_else(|| digits(cell.trim_start_matches(char::is_alphabetic).trim())?.parse().ok())
    }
}

fn digits(cell: &str) -> Option<String> {
    const GROUP: usize = 3;
    let mut groups = Vec::from_iter(cell.split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}', '’']));
    if groups.len() > 1
        && groups.last().is_some_and(|last| last.len() != GROUP && last.bytes().all(|byte| byte == b'0'))
    {
        groups.pop();
    }
    groups[1..].iter().all(|group| group.len() == GROUP).then(|| groups.concat())
}

struct Columns {
    guid: Column,
    name: Column,
    domain: Column,
    start: Column,
    end: Column,
    correlation: Column,
    pid: Column,
    thread: Column,
    agent: Column,
    target_agent: Column,
    stream: Column,
    grid: Column,
    block: Column,
    hive: Column,
}

impl Columns {
    fn new(places: &ColumnPlaces) -> Columns {
        Columns {
            guid: places.find("Guid"),
            name: places.find("Kernel_Name|Function|Direction|Product_Name"),
            domain: places.find("Domain"),
            start: places.find("Start_Timestamp"),
            end: places.find("End_Timestamp"),
            correlation: places.find("Correlation_Id"),
            pid: places.find("Process_Id"),
            thread: places.find("Thread_Id"),
            agent: places.find("Agent_Id|Source_Agent_Id|Logical_Node_Id|Node_Id"),
            target_agent: places.find("Destination_Agent_Id"),
            stream: places.find("Stream_Id|Queue_Id"),
            grid: places.find("Grid_Size_X"),
            block: places.find("Workgroup_Size_X"),
            hive: places.find("Hive_Id"),
        }
    }

    /// None for a row that is no event: an empty one, a repeated header, or a total.
    fn stamp(&self, record: &ByteRecord) -> Result<Option<Stamp>> {
        let stamp = Stamp {
            start: self.start.number(record),
            end: self.end.number(record),
            correlation: self.correlation.number(record),
        };
        let name = self.name.text(record);
        let start = self.start.text(record);
        if stamp.start.is_none() && start.replace(',', ".").parse().is_ok_and(f64::is_finite) {
            bail!(
                "its timestamp {start} is not in whole nanoseconds. A spreadsheet rounds them: use rocprofv3's own file"
            );
        }
        let is_other = name.is_empty() || (stamp.start.is_none() && letters(&start) == "starttimestamp");
        Ok((!is_other && !name.eq_ignore_ascii_case("total")).then_some(stamp))
    }
}

/// Reads the files that have one prefix.
pub struct SheetReader {
    wanted: Wanted,
    /// `rocpd convert` writes several processes to one file, each with a guid.
    processes: BTreeMap<String, Events>,
    /// GPUs that XGMI links share this number, so it tells hosts apart.
    hive: Option<String>,
}

impl SheetReader {
    pub fn new(wanted: Wanted) -> SheetReader {
        SheetReader { wanted, processes: BTreeMap::new(), hive: None }
    }

    /// Returns warnings about the file. With a `limit`, it reads only so many bytes.
    pub fn add_file(&mut self, path: &Path, limit: Option<u64>) -> Result<Vec<String>> {
        let file = text::read(path, limit)?;
        let SheetHeader { sheet, start, delimiter } = find_header(&file.bytes).context("it has no header")?;
        let mut reader =
            csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(&file.bytes[start..]);
        let places = ColumnPlaces(reader.byte_headers()?.iter().map(|name| letters(&text::as_str(name))).collect());
        let columns = Columns::new(&places);
        let width = places.0.iter().rposition(|name| !name.is_empty()).unwrap_or(0) + 1;
        let mut record = ByteRecord::new();
        let mut damaged_rows = 0;
        let mut has_whole_row = false;
        while reader.read_byte_record(&mut record)? {
            if record.len() < width {
                damaged_rows += usize::from(record.iter().skip(1).any(|cell| !cell.trim_ascii().is_empty()));
                continue;
            }
            match self.add_row(sheet, &columns, &record, path) {
                Ok(()) => has_whole_row |= columns.start.number::<u64>(&record).is_some(),
                Err(_) if has_whole_row => damaged_rows += 1,
                // A spreadsheet rounds every row.
                Err(cause) => {
                    let line = record.position().map_or(0, csv::Position::line);
                    return Err(cause.context(format!("line {line} of the table")));
                }
            }
        }
        ensure!(damaged_rows == 0 || !self.processes.is_empty(), "its rows have fewer cells than its header");
        let warning = format!("{damaged_rows} of its rows are cut short or damaged, and are left out");
        Ok((damaged_rows > 0).then_some(warning).into_iter().collect())
    }

    fn add_row(&mut self, sheet: Sheet, columns: &Columns, record: &ByteRecord, path: &Path) -> Result<()> {
        let stamp = if sheet == Sheet::Agents { None } else { columns.stamp(record)? };
        let guid = columns.guid.text(record);
        if !self.processes.contains_key(&*guid) {
            self.processes.insert(guid.to_string(), Events::new(path, self.wanted));
        }
        let Some(events) = self.processes.get_mut(&*guid) else { return Ok(()) };
        let name = columns.name.text(record);
        let agent = Agent { number: columns.agent.number(record), stream: columns.stream.number(record) };
        match (sheet, stamp) {
            (Sheet::Agents, _) => {
                if let Some(number) = agent.number {
                    events.name_agent(number, None, &name);
                }
                let hive = columns.hive.text(record);
                if self.hive.is_none() && !["", "0"].contains(&&*hive) {
                    self.hive = Some(format!("hive {hive}"));
                }
            }
            (Sheet::Kernels, Some(stamp)) => {
                if events.process.work.is_empty() {
                    events.process.path = path.to_owned();
                }
                let grid =
                    Grid { threads: columns.grid.number(record), threads_in_block: columns.block.number(record) };
                events.add_kernel(&name, stamp, agent, grid);
            }
            (Sheet::Copies, Some(stamp)) => {
                events.add_copy(&name, stamp, agent, columns.target_agent.number(record), None)
            }
            (Sheet::Calls, Some(stamp)) => {
                events.process.pid = events.process.pid.or_else(|| columns.pid.number(record));
                events.add_call(&columns.domain.text(record), &name, columns.thread.number(record), stamp);
            }
            (_, None) => {}
        }
        Ok(())
    }

    /// The files don't name their host. Without a hive, nothing says that two processes share a clock.
    pub fn finish(self, prefix: &Path) -> Recorded {
        let mut recorded = Recorded::default();
        let is_alone = self.processes.len() == 1;
        for (guid, events) in self.processes {
            let own = format!("{} {guid}", prefix.display());
            recorded.add(events, self.hive.as_ref().filter(|_| is_alone).unwrap_or(&own));
        }
        recorded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_may_be_grouped_but_not_rounded() {
        let cells = ["Agent 2", "1,234,567", "1.234.567,00", "12.0", "1.5", "8.8E+15", ""];
        let numbers = cells.map(|cell| Column(Some(0)).number::<u64>(&ByteRecord::from(vec![cell])));
        assert_eq!(numbers, [Some(2), Some(1_234_567), Some(1_234_567), Some(12), None, None, None]);
    }

    #[test]
    fn the_files_of_a_process_have_one_prefix() {
        let names = ["a/hip_job_kernel_trace.csv", "a/hip_job_rccl_api_trace.csv", "a/hip_job_hip_api_trace.csv.gz"];
        assert_eq!(names.map(|name| process_prefix(Path::new(name))), [Path::new("a/hip_job_.csv"); 3]);
    }
}
