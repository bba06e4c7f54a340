//! NPKit's dumps, from NCCL, MSCCL, RCCL and MSCCL++. Like a capture they are replayed, and never held as spans.

mod collect;
mod names;
mod replay;

use crate::model::job::Job;
use anyhow::{Context, Result, bail};
use memmap2::Mmap;
use names::{Dialect, FIRST_OWN, Names, SYNC_CPU};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const RECORD_BYTES: usize = 16;

/// What a file of a dump is, by its name. They have no header.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Gpu(u32),
    Cpu(u32),
    Kilohertz,
    Numerator,
    Denominator,
}

/// With the rank.
fn part_of(path: &Path) -> Option<(u32, Part)> {
    let (kind, rest) = path.file_name()?.to_str()?.split_once("_rank_")?;
    let (rank, rest) = rest.split_once('_').unwrap_or((rest, ""));
    let part = match (kind, rest) {
        ("gpu_events", _) => Part::Gpu(rest.strip_prefix("buf_")?.parse().ok()?),
        ("cpu_events", _) => Part::Cpu(rest.strip_prefix("channel_")?.parse().ok()?),
        ("gpu_clock_rate", "") => Part::Kilohertz,
        ("cpu_clock_period_num", "") => Part::Numerator,
        ("cpu_clock_period_den", "") => Part::Denominator,
        _ => return None,
    };
    Some((rank.parse().ok()?, part))
}

pub fn is_part(path: &Path) -> bool {
    part_of(path).is_some()
}

/// By the start of a tar archive.
pub fn is_archive(head: &[u8]) -> bool {
    head.get(257..262) == Some(b"ustar")
        && ["gpu_events_rank_", "cpu_events_rank_"]
            .iter()
            .any(|name| memchr::memmem::find(head, name.as_bytes()).is_some())
}

struct Content {
    path: PathBuf,
    bytes: Box<dyn AsRef<[u8]>>,
}

impl Content {
    fn open(path: &Path) -> Result<Content> {
        let open = || -> std::io::Result<Box<dyn AsRef<[u8]>>> {
            let file = File::open(path)?;
            // A rank has a thousand files, most of them empty, and a process only so many mappings.
            if file.metadata()?.len() < 1 << 16 {
                return Ok(Box::new(std::fs::read(path)?));
            }
            // SAFETY: NPKit writes a dump once, at its end.
            Ok(Box::new(unsafe { Mmap::map(&file) }?))
        };
        Ok(Content { path: path.to_owned(), bytes: open().with_context(|| format!("can't read {}", path.display()))? })
    }

    fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    fn records(&self) -> &[[u8; RECORD_BYTES]] {
        self.bytes().as_chunks().0
    }
}

struct RankDump {
    parts: BTreeMap<Part, Content>,
    /// For a tick.
    gpu_nanos: f64,
    cpu_nanos: f64,
}

impl RankDump {
    fn buffers(&self) -> impl Iterator<Item = (Part, &Content)> {
        self.parts.range(..Part::Kilohertz).map(|(&part, content)| (part, content))
    }
}

pub struct Dump {
    ranks: BTreeMap<u32, RankDump>,
    names: Names,
}

fn unpack(path: &Path, job: &mut Job) -> Result<Vec<Content>> {
    let (text, mut contents) = (super::text::read(path, None)?, Vec::new());
    let mut read = || -> std::io::Result<()> {
        for entry in tar::Archive::new(&text.bytes[..]).entries()? {
            let (mut entry, mut bytes) = (entry?, Vec::new());
            // A sparse one may be of any size.
            if !entry.header().entry_type().is_file() {
                continue;
            }
            entry.read_to_end(&mut bytes)?;
            contents.push(Content {
                path: path.join(entry.path()?.strip_prefix("/").unwrap_or(&entry.path()?)),
                bytes: Box::new(bytes),
            });
        }
        Ok(())
    };
    if read().is_err() || text.is_cut {
        job.warn(format!("{}: it is cut short or damaged, after {} files", path.display(), contents.len()));
    }
    Ok(contents)
}

fn rank_dump(rank: u32, mut parts: BTreeMap<Part, Content>, job: &mut Job) -> Result<RankDump> {
    let folder =
        parts.values().next().and_then(|content| content.path.parent()).map(Path::to_owned).unwrap_or_default();
    let mut number = |part: Part, name: &str, otherwise: f64| {
        let path = folder.join(format!("{name}_rank_{rank}"));
        // The user may have named only some of the files.
        if !parts.contains_key(&part) && path.is_file() {
            parts.insert(part, Content::open(&path)?);
        }
        let Some(text) = parts
            .get(&part)
            .map(|content| String::from_utf8_lossy(content.bytes()).trim().trim_start_matches('\u{feff}').to_owned())
        else {
            job.warn(format!("{} is missing, so a tick of that clock is taken as a nanosecond", path.display()));
            return Ok(otherwise);
        };
        text.parse()
            .ok()
            .filter(|value: &f64| value.is_finite() && *value > 0.0)
            .with_context(|| format!("can't read {}: it holds no positive number", path.display()))
    };
    let gpu_nanos = 1e6 / number(Part::Kilohertz, "gpu_clock_rate", 1e6)?;
    let cpu_nanos = 1e9 * number(Part::Numerator, "cpu_clock_period_num", 1.0)?
        / number(Part::Denominator, "cpu_clock_period_den", 1e9)?;
    Ok(RankDump { parts, gpu_nanos, cpu_nanos })
}

fn built_in_names(ranks: &BTreeMap<u32, RankDump>, job: &mut Job) -> Result<Names> {
    let (buffers, mut is_used) = (|| ranks.values().flat_map(RankDump::buffers), [false; 256]);
    for (part, content) in buffers() {
        // A buffer starts with the host's time, and NCCL's proxy has no event with a low id.
        let is_foreign = match (part, content.records()) {
            (Part::Gpu(_), [first, ..]) => {
                first[0] != SYNC_CPU
                    && (first[0] == 2
                        || (first[15] >> 4 == 1
                            && content.records().get(1).is_some_and(|next| next[0] == first[0].wrapping_sub(1))))
            }
            (_, [first, ..]) => (1..0x20).contains(&first[0]),
            _ => false,
        };
        if is_foreign {
            bail!(
                "{} is from MSCCL++ or a fork, whose ids differ from release to release: name its npkit_event.h with --npkit-header",
                content.path.display()
            );
        }
        content.records().iter().for_each(|record| is_used[usize::from(record[0])] = true);
    }
    let most_buffers =
        buffers().filter_map(|(part, _)| if let Part::Gpu(index) = part { Some(index) } else { None }).max();
    let has_decimals =
        ranks.values().filter_map(|rank| rank.parts.get(&Part::Kilohertz)).any(|rate| rate.bytes().contains(&b'.'));
    let dialect = match most_buffers {
        _ if has_decimals || most_buffers > Some(511) || is_used[FIRST_OWN + 4..FIRST_OWN + 26].contains(&true) => {
            Dialect::Rccl
        }
        Some(511) => Dialect::Msccl,
        _ => Dialect::Unknown,
    };
    if dialect == Dialect::Unknown && is_used[FIRST_OWN..FIRST_OWN + 4].contains(&true) {
        job.warn("the NPKit dump is ambiguous: it may be MSCCL's or RCCL's, so some spans have both names. Name its npkit_event.h with --npkit-header".to_owned());
    }
    Ok(Names::of(dialect))
}

impl Dump {
    /// `files` are its parts, or archives of them.
    pub fn read(files: &[PathBuf], header: Option<&Path>, job: &mut Job) -> Result<Dump> {
        let mut parts: BTreeMap<u32, BTreeMap<Part, Content>> = BTreeMap::new();
        for path in files {
            let contents = if is_part(path) {
                vec![Content::open(path)?]
            } else {
                unpack(path, job).with_context(|| format!("can't read {}", path.display()))?
            };
            for ((rank, part), content) in
                contents.into_iter().filter_map(|content| Some((part_of(&content.path)?, content)))
            {
                let known = parts.entry(rank).or_default();
                match known
                    .values()
                    .next()
                    .map(|first| first.path.parent())
                    .filter(|&folder| folder != content.path.parent())
                {
                    Some(folder) => job.warn(format!(
                        "several NPKit dumps have rank {rank}, and only that in {} is read",
                        folder.unwrap_or(path).display()
                    )),
                    None => _ = known.insert(part, content),
                }
            }
        }
        let ranks =
            parts.into_iter().map(|(rank, parts)| Ok((rank, rank_dump(rank, parts, job)?))).collect::<Result<_>>()?;
        let names = match header {
            Some(path) => {
                let names =
                    super::text::read(path, None).and_then(|text| Names::parse(&String::from_utf8_lossy(&text.bytes)));
                names.with_context(|| format!("can't read {}", path.display()))?
            }
            None => built_in_names(&ranks, job)?,
        };
        Ok(Dump { ranks, names })
    }
}
