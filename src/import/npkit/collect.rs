//! A dump as a part of a job, and on a timeline.

use super::replay::Found;
use super::{Dump, Part};
use crate::model::collect::Depth;
use crate::model::drawing::Drawing;
use crate::model::job::{Entry, Job, Kind, Series, Source};
use crate::model::{Category, Cut, LaneKind, Span};
use cclscope_capture::{Op, abi};
use rustc_hash::FxHashMap;
use std::io;

/// NPKit takes the host's time from a thread that spins, and counts an NVIDIA GPU's cycles at their nominal rate.
const CLOCK_ERROR_NANOS: i64 = 20_000;

/// For the events that are a whole collective on one channel.
fn collective(name: &str) -> Option<(Op, &'static str)> {
    let (op, algorithm) = match name {
        "ALL_REDUCE_RING" => (abi::CCLSCOPE_OP_ALL_REDUCE, "Ring"),
        "ALL_REDUCE_TREE_UPDOWN" | "ALL_REDUCE_TREE_SPLIT" => (abi::CCLSCOPE_OP_ALL_REDUCE, "Tree"),
        "ALL_GATHER_RING" => (abi::CCLSCOPE_OP_ALL_GATHER, "Ring"),
        "BROADCAST_RING" => (abi::CCLSCOPE_OP_BROADCAST, "Ring"),
        _ => return None,
    };
    Some((Op(op as u8), algorithm))
}

fn category(name: &str) -> Category {
    match name {
        _ if name.contains("WAIT") => Category::Wait,
        _ if name.ends_with("DATA_PROCESS") || name.ends_with("REDUCE_OR_COPY_MULTI") => Category::Copy,
        _ if name.starts_with("NET_") || name.starts_with("CONN_") => Category::Net,
        _ => Category::Kernel,
    }
}

impl Dump {
    /// A collective's size is in each of its channels' events, so the nth of a size in each buffer are one.
    pub fn collect(&self, job: &mut Job, depth: Depth) {
        let kinds: Vec<_> = self.names.names.iter().map(|name| (collective(name), category(name))).collect();
        let comm = job.comm(Source::Npkit, "unknown");
        let size = self.ranks.keys().next_back().map_or(0, |last| last.saturating_add(1));
        (job.comms[comm].size, job.comms[comm].is_mixed, job.comms[comm].members) =
            (Some(size), true, self.ranks.keys().copied().collect());
        for &rank in self.ranks.keys() {
            let data = job.ranks.entry(rank).or_default();
            if data.clock.is_empty() {
                (data.clock, data.gpu_error) = (format!("rank {rank}"), CLOCK_ERROR_NANOS);
            }
        }
        let (mut entries, mut counts, mut phases): (FxHashMap<_, usize>, FxHashMap<_, u32>, FxHashMap<_, Vec<i64>>) =
            Default::default();
        let mut gather = |Found { rank, part, name, interval: (start, end), bytes, is_cut, .. }| {
            job.earliest = Some(job.earliest.map_or(start, |earliest| earliest.min(start)));
            let (Ok(name), Part::Gpu(buffer)) = (name, part) else { return Ok(()) };
            match kinds[usize::from(name)] {
                (Some((op, algorithm)), _) => {
                    let nth = *counts.entry((rank, buffer, name, bytes)).and_modify(|count| *count += 1).or_insert(0);
                    let index = *entries.entry((rank, name, bytes, nth)).or_insert_with(|| {
                        let bytes = Some(u64::from(bytes) * if op.counts_per_rank() { size.into() } else { 1 });
                        let series = Series { comm, ..Series::default() };
                        job.entries.push(Entry::new(
                            rank,
                            None,
                            Kind { series, op, bytes, algorithm: Some(algorithm), ..Kind::default() },
                        ));
                        job.entries.len() - 1
                    });
                    let entry = &mut job.entries[index];
                    entry.gpu = Some(entry.gpu.map_or((start, end), |known| (known.0.min(start), known.1.max(end))));
                    entry.end_is_unsure |= is_cut;
                }
                (_, Category::Wait | Category::Copy) if depth == Depth::Everything && !is_cut => {
                    phases.entry((rank, name, buffer)).or_default().push(end - start)
                }
                _ => {}
            }
            Ok(())
        };
        let warnings = self.replay(&mut gather).expect("collecting can't fail");
        job.warnings.extend(warnings);
        for ((_, name, buffer), nanos) in phases {
            let kind = usize::from(kinds[usize::from(name)].1 == Category::Copy);
            job.phases.entry((self.names.names[usize::from(name)].clone(), buffer)).or_default()[kind].extend(nanos);
        }
        if job.earliest.is_none() {
            job.warn(
                "the NPKit dump is empty: the library was built with none of the events that the job has".to_owned(),
            );
        }
    }

    pub fn draw(&self, drawing: &mut Drawing) -> io::Result<()> {
        let categories: Vec<_> = self.names.names.iter().map(|name| category(name)).collect();
        let (mut current, mut rows) = (None, Vec::new());
        let mut draw = |found: Found| {
            if current.replace((found.rank, found.part)) != Some((found.rank, found.part)) {
                rows.clear();
            }
            while rows.len() <= found.row {
                let (name, kind) = match found.part {
                    Part::Gpu(number) => (format!("GPU buffer {number}"), LaneKind::Foreign { number }),
                    Part::Cpu(channel) => {
                        (format!("CPU channel {channel}"), LaneKind::Net { comm: 0, channel, sends: false })
                    }
                    _ => unreachable!("only buffers have records"),
                };
                rows.push(drawing.new_lane(
                    found.rank,
                    if rows.is_empty() { name } else { format!("{name} ({})", rows.len() + 1) },
                    kind,
                ));
            }
            let unknown;
            let (name, category) = match found.name {
                Ok(name) => (self.names.names[usize::from(name)].as_str(), categories[usize::from(name)]),
                Err(id) => {
                    unknown = format!("UNKNOWN_{id:#04x}");
                    (unknown.as_str(), Category::Kernel)
                }
            };
            let (bytes, reserved) = (Some(found.bytes.into()), (found.reserved > 0).then_some(found.reserved));
            drawing.own(
                rows[found.row],
                found.interval,
                Span {
                    name,
                    category,
                    bytes,
                    reserved,
                    starts_with_outer: found.starts_with_outer,
                    cut: found.is_cut.then_some(Cut::Lost),
                    ..Span::default()
                },
            )
        };
        self.replay(&mut draw).map(drop)
    }
}
