//! The op profiles of Tenstorrent's tt-metal: a CSV row for each operation on each device.

use super::words::{self, letters};
use crate::model::activity::{Activity, Event};
use crate::model::job::{Entry, Job, Kind, Series, Source, UNKNOWN_OP, word};
use anyhow::{Context, Result, bail};
use cclscope_capture::abi;
use std::collections::BTreeMap;
use std::path::Path;

const DURATION: &str = "DEVICE KERNEL DURATION [ns]";

/// Where the header's line starts, and the delimiter. A spreadsheet may have put lines above it.
pub fn header(bytes: &[u8]) -> Option<(usize, u8)> {
    let mut start = 0;
    for line in bytes.split_inclusive(|byte| b"\r\n".contains(byte)).take(40) {
        let names = letters(&String::from_utf8_lossy(line));
        if names.contains("opcode") && names.contains("devicekernelduration") {
            return Some((
                start,
                b",;\t|".iter().copied().max_by_key(|&mark| line.iter().filter(|&&byte| byte == mark).count())?,
            ));
        }
        start += line.len();
    }
    None
}

/// A whole number, also as a spreadsheet writes it: grouped in thousands, with a fraction of zero, or with an exponent.
fn whole(cell: &str) -> Option<i64> {
    let digits: String = cell.chars().filter(|c| !c.is_whitespace() && *c != '\'').collect();
    let groups: Vec<&str> = digits.split([',', '.']).collect();
    let is_grouped = groups.len() > 1 && groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
    let number: f64 = if is_grouped { groups.concat() } else { digits.replace(',', ".") }.parse().ok()?;
    (number.abs() < 1e16).then_some(number.round() as i64)
}

struct Row<'a> {
    columns: &'a BTreeMap<String, usize>,
    record: csv::ByteRecord,
}

impl Row<'_> {
    fn text(&self, column: &str) -> String {
        let cell = self.columns.get(&letters(column)).and_then(|&index| self.record.get(index));
        String::from_utf8_lossy(cell.unwrap_or_default()).trim().to_owned()
    }

    fn number(&self, column: &str) -> Result<Option<i64>> {
        let (cell, line) = (self.text(column), self.record.position().map_or(0, csv::Position::line));
        let is_empty = cell.is_empty() || cell == "-";
        if is_empty {
            Ok(None)
        } else {
            whole(&cell).map(Some).with_context(|| format!("row {line}: {column} is {cell:?}, not a number"))
        }
    }

    fn attribute(&self, name: &str) -> Option<String> {
        Some(
            self.text("ATTRIBUTES")
                .replace(['‘', '’'], "'")
                .split_once(&format!("'{name}': '"))?
                .1
                .split('\'')
                .next()?
                .to_owned(),
        )
    }

    /// The logical size of a tensor such as `INPUT_0`.
    fn bytes(&self, tensor: &str) -> Option<u64> {
        let length = |axis: &str| {
            let cell = Some(self.text(&format!("{tensor}_{axis}_PAD[LOGICAL]")))
                .filter(|cell| !cell.is_empty())
                .unwrap_or_else(|| self.text(&format!("{tensor}_{axis}")));
            u64::try_from(whole(cell.trim_end_matches(']').rsplit('[').next()?)?).ok()
        };
        // For a tile of 1,024 elements. The block formats have an exponent for each 16.
        let tile = match self.text(&format!("{tensor}_DATATYPE")).to_uppercase().as_str() {
            "BFLOAT4_B" => 576,
            "BFLOAT8_B" => 1088,
            "UINT8" => 1024,
            "BFLOAT16" | "UINT16" => 2048,
            "FLOAT32" | "UINT32" | "INT32" => 4096,
            _ => return None,
        };
        Some(
            ["W", "Z", "Y", "X"].into_iter().try_fold(tile, |bytes: u64, axis| bytes.checked_mul(length(axis)?))?
                / 1024,
        )
    }
}

pub fn add(path: &Path, bytes: &[u8], job: &mut Job) -> Result<()> {
    let (start, delimiter) = header(bytes).context("it has no header")?;
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(&bytes[start..]);
    let columns: BTreeMap<String, usize> =
        reader.byte_headers()?.iter().map(|name| letters(&String::from_utf8_lossy(name))).zip(0..).collect();
    // For each device: when its last kernel ended, and how many operations each communicator has had. The devices'
    // cycle counters start apart, and a spreadsheet rounds them, so times are added up from durations and gaps.
    let mut devices: BTreeMap<u32, (i64, BTreeMap<usize, u64>)> = BTreeMap::new();
    let mut records = reader.into_byte_records().peekable();
    while let Some(record) = records.next() {
        let row = Row { columns: &columns, record: record? };
        let name = row.text("OP CODE");
        if records.peek().is_none() && row.record.len() < columns.len() && !bytes.ends_with(b"\n") {
            job.warn(format!("{}: its last row is cut short, and is left out", path.display()));
            break;
        }
        // Signposts and operations on the host have no time on a device.
        let is_data = !["", "opcode", "total", "sum"].contains(&letters(&name).as_str());
        let Some(duration @ 0..) = (if is_data { row.number(DURATION)? } else { None }) else { continue };
        let rank = u32::try_from(row.number("DEVICE ID")?.unwrap_or(0)).context("a DEVICE ID is out of range")?;
        let data = job.ranks.entry(rank).or_default();
        let resumed = || (data.events.iter().map(|event| event.interval.1).max().unwrap_or(0), BTreeMap::new());
        let (is_first, (time, counts)) = (!devices.contains_key(&rank), devices.entry(rank).or_insert_with(resumed));
        let gap = row.number("OP TO OP LATENCY [ns]")?.filter(|_| !is_first);
        let start = (*time + gap.unwrap_or(0)).clamp(0, 1 << 60);
        *time = start + duration;
        let is_communication =
            words::is_communication(&name) || name.contains("RingJoint") || name.contains("AllBroadcast");
        data.device = Some(format!("device {rank}"));
        let activity = Some(if is_communication { Activity::Communication } else { Activity::Compute });
        data.events.push(Event {
            lane: "device".into(),
            on_gpu: true,
            activity,
            name: name.as_str().into(),
            interval: (start, *time),
            arguments: None,
        });

        let op = words::op(&name);
        if !is_communication || op == UNKNOWN_OP {
            continue;
        }
        let axis = row.attribute("cluster_axis").filter(|axis| axis.parse::<u32>().is_ok());
        let comm = job.comm(Source::TtMetal, &axis.map_or("mesh".to_owned(), |axis| format!("axis {axis}")));
        let known = &mut job.comms[comm];
        // The rows of a mesh each run it among themselves, and the profile doesn't say which device is in which.
        (known.size, known.is_mixed) =
            (row.attribute("ring_size").and_then(|size| size.parse().ok()).or(known.size), true);
        known.members.insert(rank);
        let seq = counts.entry(comm).or_insert_with(|| {
            job.entries.iter().filter(|entry| (entry.rank, entry.series.comm) == (rank, comm)).count() as u64
        });
        let topology =
            row.attribute("topology").map(|topology| topology.rsplit("::").next().unwrap_or_default().to_owned());
        let words = [topology, name.contains("Async").then(|| "async".to_owned())]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ");
        let seq = std::mem::replace(seq, *seq + 1);
        let kind = Kind {
            series: Series { comm, pair: None, op: None },
            op,
            bytes: row.bytes(if op.is(abi::CCLSCOPE_OP_ALL_GATHER) { "OUTPUT_0" } else { "INPUT_0" }),
            datatype: Some(word(&row.text("INPUT_0_DATATYPE").to_lowercase())).filter(|name| !name.is_empty()),
            algorithm: Some(word(&words)).filter(|words| !words.is_empty()),
            links: row.attribute("num_links").and_then(|links| links.parse().ok()),
            duration: Some(duration),
            gap,
            ..Kind::default()
        };
        let call = row.number("HOST DURATION [ns]")?.map(|host| (start, start + host.max(0)));
        job.entries.push(Entry { call, ..Entry::new(rank, Some(seq), kind) });
    }
    if devices.is_empty() {
        bail!("no row has a {DURATION}");
    }
    Ok(())
}
