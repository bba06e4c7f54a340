//! The results of nccl-tests and rccl-tests.

mod json;
mod table;

pub use json::{from_json, is_json, may_be_json};
pub use table::{Tables, has_header};

use super::process::LineNumber;
use crate::input::words;
use crate::model::{Nanos, Op, datatype, op};

/// The names of the data types, in the order of `ncclDataType_t`.
const TYPES: [&str; 12] =
    ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"];
/// A table prints bandwidths with two decimals.
const BANDWIDTH_ROUNDING: f64 = 0.0051;
/// A table prints times with at least four digits, or with two decimals.
const TIME_ROUNDING: f64 = 0.006;
/// A time from this on may not fit its column, and is then printed with two digits, as in `1.8e+07`.
const LEAST_COARSE_MICROS: f64 = 1e7;
const COARSE_TIME_ROUNDING: f64 = 0.053;
/// Below this, two decimals of a bandwidth are too few to give a time.
const LEAST_PRECISE_GBPS: f64 = 0.1;
/// A longer time is damage, and could overflow a sum.
const LONGEST_MICROS: f64 = 1e11;
/// The bus bandwidth tells apart at most so many ranks.
const MOST_DEDUCED_RANKS: u32 = 1024;

/// One run of one test.
#[derive(Default)]
pub struct Benchmark {
    pub file: usize,
    pub line: LineNumber,
    /// Such as `all_reduce_perf`. Older releases don't print it.
    pub program: Option<String>,
    pub library: Option<String>,
    pub devices: Vec<TestedDevice>,
    /// For a file that has no list of devices.
    pub stated_ranks: Option<u32>,
    pub rows: Vec<Measurement>,
    /// How many rows can't be read.
    pub damaged_rows: u64,
    /// The test's own verdict is that values were wrong.
    pub has_failed: bool,
    pub is_finished: bool,
    pub is_json: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct TestedDevice {
    pub host: String,
    pub pid: Option<u32>,
    /// With `NCCL_TESTS_SPLIT`, each group is a communicator, and the figures are the means of all groups.
    pub group: u32,
    pub number: u32,
    pub bus: Option<String>,
    pub model: Option<String>,
}

/// One row's figures out of place, or in place if it has only those.
#[derive(Clone, Copy, Debug, Default)]
pub struct Measurement {
    pub bytes: u64,
    pub elements: Option<u64>,
    /// An `ncclDataType_t`.
    pub datatype: Option<u8>,
    pub reduces: bool,
    pub has_root: bool,
    /// None if the test printed the host's time instead.
    pub micros: Option<f64>,
    pub algbw: f64,
    pub busbw: f64,
    /// In either placement.
    pub has_wrong_values: bool,
    pub checks: Checks,
}

/// The placements in which the test checked the values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Checks {
    #[default]
    Unknown,
    /// Only the tests of all-to-all and of sends do so.
    OutOfPlace,
    Both,
}

fn datatype_number(name: &str) -> Option<u8> {
    let name = words::letters(name).replace("fp8", "f8");
    TYPES.iter().position(|known| *known == name).map(|number| number as u8)
}

/// The library of a version code such as 22902.
fn library(code: u32) -> String {
    // Before NCCL 2.9 the code had one digit less.
    let major_unit = if code < 10_000 { 1000 } else { 10_000 };
    format!("NCCL {}.{}.{}", code / major_unit, code % major_unit / 100, code % 100)
}

fn op_in_name(name: &str) -> Op {
    if words::letters(name).contains("sendrecv") { op::SEND } else { words::op(name) }
}

fn is_coarse(micros: f64) -> bool {
    micros >= LEAST_COARSE_MICROS && micros % (LEAST_COARSE_MICROS / 10.0) == 0.0
}

impl Measurement {
    pub fn nanos(&self) -> Option<Nanos> {
        let by_bandwidth = (self.algbw >= LEAST_PRECISE_GBPS).then(|| self.bytes as f64 / self.algbw / 1e3);
        let precise = self.micros.filter(|&micros| !is_coarse(micros));
        let micros =
            precise.or(by_bandwidth).or(self.micros).filter(|micros| (0.0..LONGEST_MICROS).contains(micros))?;
        Some((micros * 1e3).round() as Nanos)
    }

    /// Whether its bandwidth is its size over its time.
    pub fn is_consistent(&self) -> bool {
        self.micros.is_none_or(|micros| {
            let algbw = self.bytes as f64 / micros / 1e3;
            let rounding = if is_coarse(micros) { COARSE_TIME_ROUNDING } else { TIME_ROUNDING };
            self.bytes == 0 || (algbw - self.algbw).abs() <= BANDWIDTH_ROUNDING + algbw * rounding
        })
    }

    fn fits(&self, op: Op, ranks: u32) -> bool {
        let factor = op::bus_factor(op, ranks);
        // Large bandwidths are printed with fewer decimals.
        let rounding =
            if self.busbw.max(self.algbw) >= 1000.0 { 10.0 * BANDWIDTH_ROUNDING } else { BANDWIDTH_ROUNDING };
        (self.algbw * factor - self.busbw).abs() <= rounding * (1.0 + factor)
    }

    /// How many times its size holds its count of elements: 1, or the number of ranks if the count is one rank's.
    fn shares(&self) -> Option<u64> {
        self.bytes.checked_div(self.elements?.checked_mul(datatype::of_nccl(self.datatype?)?.bytes)?)
    }

    /// The operations whose tests print such a row.
    fn possible_ops(&self) -> &'static [Op] {
        let is_whole = self.shares() == Some(1);
        match (self.reduces, self.has_root, is_whole, self.checks) {
            (true, true, ..) => &[op::REDUCE],
            (true, false, false, _) => &[op::REDUCE_SCATTER],
            (true, false, true, Checks::Both) => &[op::ALL_REDUCE],
            (true, false, true, Checks::Unknown) => &[op::ALL_REDUCE, op::SEND],
            (_, false, true, _) => &[op::SEND],
            (false, true, true, _) => &[op::BROADCAST],
            (false, true, false, _) => &[op::GATHER, op::SCATTER],
            (false, false, false, Checks::Both) => &[op::ALL_GATHER],
            (false, false, false, Checks::OutOfPlace) => &[op::ALL_TO_ALL],
            (false, false, false, Checks::Unknown) => &[op::ALL_GATHER, op::ALL_TO_ALL],
        }
    }
}

impl Benchmark {
    /// The operation that it tested. If the file doesn't name the program, the columns and then the file's name decide.
    pub fn op(&self, file_name: &str) -> Op {
        if let Some(program) = &self.program {
            return op_in_name(program);
        }
        let Some(largest) = self.rows.iter().max_by_key(|row| row.bytes) else { return op::UNKNOWN };
        let mut possible = largest.possible_ops().to_vec();
        possible.retain(|&op| {
            self.listed_ranks().is_none_or(|ranks| largest.fits(op, ranks)) || self.deduced_ranks(op).is_some()
        });
        match possible[..] {
            [only] => only,
            _ => possible.into_iter().find(|&op| op == op_in_name(file_name)).unwrap_or(op::UNKNOWN),
        }
    }

    fn listed_ranks(&self) -> Option<u32> {
        let Some(first) = self.devices.first() else { return self.stated_ranks };
        Some(self.devices.iter().filter(|device| device.group == first.group).count() as u32)
    }

    fn has_ranks(&self, op: Op, ranks: u32) -> bool {
        self.rows.iter().all(|row| row.fits(op, ranks))
    }

    /// The only number of ranks that gives its sizes or its bus bandwidths.
    fn deduced_ranks(&self, op: Op) -> Option<u32> {
        let largest = self.rows.iter().max_by_key(|row| row.bytes)?;
        let by_count = largest.shares().filter(|_| op.counts_per_rank()).and_then(|shares| u32::try_from(shares).ok());
        if let Some(ranks @ 1..) = by_count {
            return self.has_ranks(op, ranks).then_some(ranks);
        }
        let mut fitting =
            (1..=MOST_DEDUCED_RANKS).filter(|&ranks| largest.fits(op, ranks) && self.has_ranks(op, ranks));
        fitting.next().filter(|_| fitting.next().is_none())
    }

    /// The size of its communicator. The list of devices may be incomplete, so it must agree with the bandwidths.
    pub fn ranks(&self, op: Op) -> Option<u32> {
        let listed = self.listed_ranks().filter(|&ranks| op == op::UNKNOWN || self.has_ranks(op, ranks));
        listed.or_else(|| self.deduced_ranks(op))
    }

    /// Whether it is the JSON that the same run wrote beside its table.
    pub fn repeats(&self, table: &Benchmark) -> bool {
        let has_same_process = match (self.devices.first(), table.devices.first()) {
            (Some(own), Some(other)) => own.host == other.host && own.pid == other.pid,
            _ => true,
        };
        let is_same_row = |(own, other): (&Measurement, &Measurement)| {
            own.bytes == other.bytes && (own.busbw - other.busbw).abs() <= BANDWIDTH_ROUNDING.max(own.busbw * 1e-4)
        };
        self.is_json
            && !table.is_json
            && has_same_process
            && self.rows.len() == table.rows.len()
            && self.rows.iter().zip(&table.rows).all(is_same_row)
    }
}
