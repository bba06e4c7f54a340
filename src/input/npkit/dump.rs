//! The files of a dump: which rank and buffer each is, how fast their clocks tick, and which library wrote them.

use super::names::{Dialect, EventNames, FIRST_OWN_ID, SYNC_CPU};
use super::record::{RECORD_BYTES, Record, Tick};
use crate::input::compression::plain_name;
use crate::input::text::{self, FileBytes, LEAST_MAPPED_BYTES};
use crate::input::warnings::{Unreadable, Warnings, left_out};
use crate::model::Rank;
use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// MSCCL writes 512 buffers for each rank, NCCL fewer and RCCL more.
const MSCCLS_LAST_BUFFER: u32 = 511;
/// MSCCL and RCCL give these ids different meanings, and only RCCL has the ids after them.
const AMBIGUOUS_IDS: Range<u8> = FIRST_OWN_ID..FIRST_OWN_ID + 4;
const RCCLS_IDS: Range<u8> = AMBIGUOUS_IDS.end..FIRST_OWN_ID + 26;
/// The id of the host's time sync in MSCCL++.
const MSCCLPP_SYNC_CPU: u8 = 2;
/// NCCL's proxy has no event with one of these ids.
const LOW_IDS: Range<u8> = 1..0x20;

/// A file of records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BufferId {
    Gpu { number: u32 },
    Cpu { channel: u32 },
}

/// What a file of a dump holds. Only its name says so.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FileRole {
    Buffer(BufferId),
    GpuKilohertz,
    CpuPeriodNumerator,
    CpuPeriodDenominator,
}

fn parse_name(path: &Path) -> Option<(Rank, FileRole)> {
    let (prefix, rest) = plain_name(path).to_str()?.split_once("_rank_")?;
    let (rank, suffix) = rest.split_once('_').unwrap_or((rest, ""));
    let role = match (prefix, suffix) {
        ("gpu_events", _) => FileRole::Buffer(BufferId::Gpu { number: suffix.strip_prefix("buf_")?.parse().ok()? }),
        ("cpu_events", _) => {
            FileRole::Buffer(BufferId::Cpu { channel: suffix.strip_prefix("channel_")?.parse().ok()? })
        }
        ("gpu_clock_rate", "") => FileRole::GpuKilohertz,
        ("cpu_clock_period_num", "") => FileRole::CpuPeriodNumerator,
        ("cpu_clock_period_den", "") => FileRole::CpuPeriodDenominator,
        _ => return None,
    };
    Some((Rank(rank.parse().ok()?), role))
}

pub fn has_name_of_dump_file(path: &Path) -> bool {
    parse_name(path).is_some()
}

pub struct DumpFile {
    pub path: PathBuf,
    bytes: FileBytes,
}

impl DumpFile {
    fn open(path: &Path) -> Result<DumpFile> {
        let bytes = read_or_map(path).with_context(|| format!("can't read {}", path.display()))?;
        Ok(DumpFile { path: path.to_owned(), bytes })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn records(&self) -> &[[u8; RECORD_BYTES]] {
        self.bytes().as_chunks().0
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    fn positive_number(&self) -> Result<f64> {
        let text = String::from_utf8_lossy(self.bytes());
        let number = text.trim().trim_start_matches('\u{feff}').parse::<f64>().ok();
        let number = number.filter(|number| number.is_finite() && *number > 0.0);
        number.with_context(|| format!("can't read {}: it holds no positive number", self.path.display()))
    }
}

fn read_or_map(path: &Path) -> io::Result<FileBytes> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    if size >= LEAST_MAPPED_BYTES {
        // SAFETY: NPKit writes a dump once, when the job ends, so the file doesn't change while it is mapped.
        return Ok(FileBytes::Mapped(unsafe { Mmap::map(&file) }?));
    }
    let mut bytes = Vec::new();
    if size > 0 {
        file.read_to_end(&mut bytes)?;
    }
    Ok(FileBytes::Read(bytes))
}

pub struct RankDump {
    pub buffers: BTreeMap<BufferId, DumpFile>,
    pub gpu_tick: Tick,
    pub cpu_tick: Tick,
    /// The dump says how fast the rank's clocks tick. Otherwise its times are a guess.
    pub has_rates: bool,
    /// RCCL writes its clock's rate with a fraction.
    rate_has_fraction: bool,
}

impl RankDump {
    pub fn record_count(&self) -> usize {
        self.buffers.values().map(|file| file.records().len()).sum()
    }
}

pub struct Dump {
    pub ranks: BTreeMap<Rank, RankDump>,
    pub names: EventNames,
    pub warnings: Warnings,
}

impl Dump {
    pub fn open(paths: &[PathBuf], header: Option<&Path>) -> Result<Dump> {
        let mut warnings = Warnings::default();
        let mut ranks = BTreeMap::new();
        let mut unreadable = Vec::new();
        for (rank, files) in files_by_rank(paths, &mut unreadable) {
            match (RankFiles { rank, files, warnings: &mut warnings }).into_dump() {
                Ok(dump) => _ = ranks.insert(rank, dump),
                Err(cause) => unreadable.push(format!("{cause:#}, and rank {rank} needs it")),
            }
        }
        ensure!(!ranks.is_empty(), Unreadable(unreadable));
        for cause in unreadable {
            warnings.add(left_out(&cause));
        }
        let names = match header {
            Some(path) => read_header(path).with_context(|| format!("can't read {}", path.display()))?,
            None => EventNames::of(guess_dialect(&ranks, &mut warnings)?),
        };
        Ok(Dump { ranks, names, warnings })
    }
}

fn read_header(path: &Path) -> Result<EventNames> {
    EventNames::parse(&String::from_utf8_lossy(&text::read(path, None)?.bytes))
}

fn files_by_rank(paths: &[PathBuf], unreadable: &mut Vec<String>) -> BTreeMap<Rank, BTreeMap<FileRole, DumpFile>> {
    let mut ranks: BTreeMap<Rank, BTreeMap<FileRole, DumpFile>> = BTreeMap::new();
    for path in paths {
        let Some((rank, role)) = parse_name(path) else { continue };
        match DumpFile::open(path) {
            Ok(file) => _ = ranks.entry(rank).or_default().insert(role, file),
            Err(cause) => unreadable.push(format!("{cause:#}")),
        }
    }
    ranks
}

struct RankFiles<'a> {
    rank: Rank,
    /// There is at least one.
    files: BTreeMap<FileRole, DumpFile>,
    warnings: &'a mut Warnings,
}

impl RankFiles<'_> {
    fn into_dump(mut self) -> Result<RankDump> {
        let kilohertz = self.number(FileRole::GpuKilohertz, "gpu_clock_rate")?;
        let numerator = self.number(FileRole::CpuPeriodNumerator, "cpu_clock_period_num")?;
        let denominator = self.number(FileRole::CpuPeriodDenominator, "cpu_clock_period_den")?;
        let rate_has_fraction =
            self.files.get(&FileRole::GpuKilohertz).is_some_and(|rate| rate.bytes().contains(&b'.'));
        let mut buffers = BTreeMap::new();
        for (role, file) in self.files {
            if let FileRole::Buffer(id) = role {
                buffers.insert(id, file);
            }
        }
        Ok(RankDump {
            buffers,
            gpu_tick: Tick::from_nanos(1e6 / kilohertz.unwrap_or(1e6)),
            cpu_tick: Tick::from_nanos(1e9 * numerator.unwrap_or(1.0) / denominator.unwrap_or(1e9)),
            has_rates: kilohertz.is_some() && numerator.is_some() && denominator.is_some(),
            rate_has_fraction,
        })
    }

    fn number(&mut self, role: FileRole, prefix: &str) -> Result<Option<f64>> {
        let folder = self.files.values().next().map_or(Path::new(""), DumpFile::folder);
        let path = folder.join(format!("{prefix}_rank_{}", self.rank));
        // The user may have named only some of the files.
        if !self.files.contains_key(&role) && path.is_file() {
            self.files.insert(role, DumpFile::open(&path)?);
        }
        let Some(file) = self.files.get(&role) else {
            self.warnings.add(format!(
                "{} is missing, so the rank's durations are unknown, and a tick is drawn as a nanosecond",
                path.display()
            ));
            return Ok(None);
        };
        file.positive_number().map(Some)
    }
}

fn guess_dialect(ranks: &BTreeMap<Rank, RankDump>, warnings: &mut Warnings) -> Result<Dialect> {
    let mut files = Vec::new();
    let mut last_buffer = None;
    for (&id, file) in ranks.values().flat_map(|rank| &rank.buffers) {
        ensure!(
            !has_foreign_ids(id, file),
            "{} is from MSCCL++ or a fork, whose ids differ from release to release: name its npkit_event.h with --npkit-header",
            file.path.display()
        );
        if let BufferId::Gpu { number } = id {
            last_buffer = last_buffer.max(Some(number));
        }
        files.push(file);
    }
    if ranks.values().any(|rank| rank.rate_has_fraction) || last_buffer > Some(MSCCLS_LAST_BUFFER) {
        return Ok(Dialect::Rccl);
    }
    match files.into_par_iter().filter_map(highest_known_id).max() {
        Some(id) if RCCLS_IDS.contains(&id) => Ok(Dialect::Rccl),
        _ if last_buffer == Some(MSCCLS_LAST_BUFFER) => Ok(Dialect::Msccl),
        Some(id) if AMBIGUOUS_IDS.contains(&id) => {
            warnings.add(
                "the NPKit dump is ambiguous: it may be MSCCL's or RCCL's, so some spans have both names. Name its \
                 npkit_event.h with --npkit-header",
            );
            Ok(Dialect::Unknown)
        }
        _ => Ok(Dialect::Unknown),
    }
}

fn highest_known_id(file: &DumpFile) -> Option<u8> {
    file.records().iter().map(|record| Record::new(record).id).filter(|&id| id < RCCLS_IDS.end).max()
}

/// Whether a buffer's first records show ids that aren't those of NCCL, MSCCL and RCCL.
fn has_foreign_ids(buffer: BufferId, file: &DumpFile) -> bool {
    let mut records = file.records().iter().map(Record::new);
    let Some(first) = records.next() else { return false };
    if let BufferId::Cpu { .. } = buffer {
        return LOW_IDS.contains(&first.id);
    }
    // A GPU's buffer starts with the host's time and then its own, whose id is one less.
    let starts_with_syncs =
        first.has_time_since_1970() && records.next().is_some_and(|next| next.id == first.id.wrapping_sub(1));
    first.id != SYNC_CPU && (first.id == MSCCLPP_SYNC_CPU || starts_with_syncs)
}
