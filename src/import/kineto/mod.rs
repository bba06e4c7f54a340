//! PyTorch's traces, from NVIDIA's and AMD's GPUs.

mod parse;

use super::text::{Content, rank_in_name};
use super::words::{self, whole};
use crate::model::job::{Activity, Entry, Event, Interval, Job, Series, Source, UNKNOWN_OP};
use anyhow::{Result, ensure};
use cclscope_capture::abi;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const NO_GROUP: &str = "unknown";

#[derive(Default)]
pub struct Traces {
    /// For each rank, its files and the time that each covers.
    seen: BTreeMap<u32, Vec<(PathBuf, Interval)>>,
}

/// All that is needed of most events' arguments.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Ids {
    #[serde(deserialize_with = "id")]
    correlation: Option<i64>,
    #[serde(rename = "External id", alias = "external id", deserialize_with = "id")]
    external: Option<i64>,
    #[serde(deserialize_with = "id")]
    device: Option<i64>,
}

fn id<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    Value::deserialize(deserializer).map(|value| whole(Some(&value)).map(|id| id as i64))
}

/// A span on the host that describes a collective.
struct Annotation<'a> {
    event: &'a parse::Event<'a>,
    interval: Interval,
}

/// What ties a kernel to the host.
#[derive(Default)]
struct Host<'a> {
    /// By correlation: the thread, and when.
    launches: FxHashMap<i64, (&'a str, Interval)>,
    /// By thread, in order of their start.
    annotations: FxHashMap<&'a str, Vec<Annotation<'a>>>,
    by_external_id: FxHashMap<i64, (&'a str, Interval)>,
}

fn ids(event: &parse::Event) -> Ids {
    event.args.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

fn plain(raw: Option<&serde_json::value::RawValue>) -> &str {
    raw.map_or("", |raw| raw.get().trim_matches('"'))
}

fn text(value: Option<&Value>) -> Option<String> {
    value.filter(|value| !value.is_null()).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl<'a> Host<'a> {
    /// The annotations around a kernel's launch, innermost first, and the launch.
    fn around(&self, ids: &Ids) -> (Vec<&Annotation<'a>>, Option<Interval>) {
        let launch =
            ids.correlation.and_then(|id| self.launches.get(&id)).or_else(|| self.by_external_id.get(&ids.external?));
        let Some(&(thread, (start, end))) = launch else { return (Vec::new(), None) };
        let all = self.annotations.get(thread).map_or(&[][..], Vec::as_slice);
        let before = all[..all.partition_point(|each| each.interval.0 <= start)].iter().rev().take(4);
        (before.filter(|each| start <= each.interval.1).collect(), Some((start, end)))
    }
}

/// The elements and the type of the tensor that an `nccl:` annotation has.
fn tensor(arguments: &Map<String, Value>) -> Option<(u64, String)> {
    let sizes = arguments.get("Input Dims")?.get(0)?.as_array()?;
    let count = sizes.iter().try_fold(1u64, |count, size| count.checked_mul(size.as_u64()?))?;
    Some((count, text(arguments.get("Input type")?.get(0))?))
}

fn entry(job: &mut Job, rank: u32, about: &Map<String, Value>, kernel: &parse::Event, host: &Host) -> Entry {
    let (annotations, launch) = host.around(&ids(kernel));
    let named =
        annotations.iter().find(|each| each.event.name.as_deref().is_some_and(|name| name != "record_param_comms"));
    let (mut arguments, tensor) = (kernel.arguments(), named.and_then(|named| tensor(&named.event.arguments())));
    for (key, value) in annotations.iter().flat_map(|each| each.event.arguments()) {
        arguments.entry(key).or_insert(value);
    }
    let (kernel_name, get) = (kernel.name.as_deref().unwrap_or_default(), |key: &str| arguments.get(key));
    let names = [
        text(get("Collective name")),
        named.and_then(|named| named.event.name.clone()),
        kernel_name.split('(').next().map(str::to_owned),
    ];
    let op =
        names.into_iter().flatten().map(|name| words::op(&name)).find(|&op| op != UNKNOWN_OP).unwrap_or(UNKNOWN_OP);

    let distributed = about.get("distributedInfo").unwrap_or(&Value::Null);
    let group = text(get("Process Group Name"));
    let comm = job.comm(Source::PyTorch, group.as_deref().unwrap_or(NO_GROUP));
    let configured =
        distributed["pg_config"].as_array().into_iter().flatten().find(|config| text(config.get("pg_name")) == group);
    let listed = [get("Process Group Ranks"), configured.map(|config| &config["ranks"])]
        .into_iter()
        .flatten()
        .map(words::ranks)
        .find(|ranks| !ranks.is_empty());
    let size = whole(get("Group size").or(distributed.get("world_size"))).map(|size| size as u32);
    let known = &mut job.comms[comm];
    known.members.extend(listed.iter().flatten().chain([&rank]));
    (known.size, known.is_mixed) = (known.size.or(size), group.is_none());
    known.description = known.description.take().or_else(|| text(get("Process Group Description")));

    let datatype = text(get("dtype")).or(tensor.clone().map(|tensor| tensor.1)).and_then(|name| words::datatype(&name));
    let (read, written) = (whole(get("In msg nelems")), whole(get("Out msg nelems")));
    let count = match op.0.into() {
        abi::CCLSCOPE_OP_ALL_GATHER | abi::CCLSCOPE_OP_GATHER => read
            .or(tensor.map(|tensor| tensor.0))
            .zip(size)
            .and_then(|(count, size)| count.checked_mul(size.into()))
            .or(written),
        abi::CCLSCOPE_OP_SCATTER => written.zip(size).and_then(|(count, size)| count.checked_mul(size.into())),
        abi::CCLSCOPE_OP_RECV => read.max(written).or(tensor.map(|tensor| tensor.0)),
        _ => read.or(tensor.map(|tensor| tensor.0)),
    };
    let sends = op.is(abi::CCLSCOPE_OP_SEND);
    let peer = whole(get(if sends { "Dst Rank" } else { "Src Rank" })).filter(|_| op.is_p2p());
    let peer =
        peer.and_then(|peer| listed.as_ref().map_or(Some(peer as u32), |ranks| ranks.get(peer as usize).copied()));
    // A send whose peer isn't named can be matched with nothing.
    let pair =
        op.is_p2p().then(|| if sends { (rank, peer.unwrap_or(u32::MAX)) } else { (peer.unwrap_or(u32::MAX), rank) });
    Entry {
        rank,
        series: Series { comm, pair, op: None },
        // Sends and receives are counted for the group, not for the pair.
        seq: whole(get("Seq")).filter(|_| !op.is_p2p() && group.is_some()),
        op,
        bytes: count.zip(datatype).and_then(|(count, (_, size))| count.checked_mul(size)),
        datatype: datatype.map(|(name, _)| name),
        peer,
        links: get("grid").and_then(|grid| whole(grid.get(0))).map(|blocks| blocks as u32),
        call: annotations.last().map(|outermost| outermost.interval).or(launch),
        ..Entry::default()
    }
}

impl Traces {
    fn rank(&self, path: &Path, about: &Map<String, Value>, job: &mut Job) -> u32 {
        let given = whole(about.get("distributedInfo").and_then(|info| info.get("rank")))
            .and_then(|rank| u32::try_from(rank).ok());
        given.or_else(|| rank_in_name(path)).unwrap_or_else(|| {
            let rank = (0..).find(|rank| !self.seen.contains_key(rank)).unwrap_or(0);
            if rank > 0 {
                job.warn(format!(
                    "{}: neither it nor its name says its rank, so it is taken as rank {rank}",
                    path.display()
                ));
            }
            rank
        })
    }

    pub fn add(&mut self, path: &Path, content: &Content, job: &mut Job) -> Result<()> {
        let source = String::from_utf8_lossy(&content.bytes);
        let mended;
        let trace = match parse::parse(&source) {
            Ok(trace) => trace,
            Err(_) => {
                mended = super::text::finite(&source);
                parse::parse(&mended)?
            }
        };
        if trace.is_cut || content.is_cut {
            ensure!(!trace.events.is_empty(), "it is cut short before its first event");
            job.warn(format!("{}: it is cut short, after {} events", path.display(), trace.events.len()));
        }
        let rank = self.rank(path, &trace.about, job);
        let base = whole(trace.about.get("baseTimeNanoseconds")).map_or(0, |base| base.min(1 << 61) as i64);
        let mut spans = Vec::new();
        for event in trace.events.iter().filter(|event| event.ph == "X") {
            let category = event.cat.as_deref().unwrap_or_default().to_ascii_lowercase();
            match event.interval() {
                // Old versions have the time since 1970 in each event.
                Some((start, end)) if category != "trace" => {
                    spans.push((event, category, if start < base { (base + start, base + end) } else { (start, end) }))
                }
                Some(_) => {}
                None => job.warn(format!("{}: spans without a time or a duration are left out", path.display())),
            }
        }
        spans.sort_by_key(|(.., interval)| interval.0);
        let covered = (spans.first().map_or(0, |span| span.2.0), spans.iter().map(|span| span.2.1).max().unwrap_or(0));
        let earlier = self.seen.entry(rank).or_default();
        if let Some((other, _)) = earlier.iter().find(|(_, time)| time.0 < covered.1 && covered.0 < time.1) {
            job.warn(format!(
                "{}: left out, since {} has rank {rank} at the same time",
                path.display(),
                other.display()
            ));
            return Ok(());
        }
        earlier.push((path.to_owned(), covered));

        let mut host = Host::default();
        for (event, category, interval) in &spans {
            let (name, thread) = (event.name.as_deref().unwrap_or_default(), plain(event.tid));
            if matches!(category.as_str(), "cuda_runtime" | "cuda_driver" | "runtime") {
                host.launches.extend(ids(event).correlation.map(|id| (id, (thread, *interval))));
            } else if !category.starts_with("gpu_") && (name.starts_with("nccl:") || name == "record_param_comms") {
                host.annotations.entry(thread).or_default().push(Annotation { event, interval: *interval });
                host.by_external_id.extend(ids(event).external.map(|id| (id, (thread, *interval))));
            }
        }
        let (mut events, mut device) = (Vec::with_capacity(spans.len()), None);
        let mut kinds: FxHashMap<&str, Activity> = FxHashMap::default();
        for (event, category, interval) in &spans {
            let name = event.name.as_deref().unwrap_or_default();
            let activity = match category.as_str() {
                "kernel" => Some(*kinds.entry(name).or_insert_with(|| {
                    if words::is_communication(name) { Activity::Communication } else { Activity::Compute }
                })),
                "gpu_memcpy" | "gpu_memset" | "memcpy" | "memset" => Some(Activity::Memory),
                _ => None,
            };
            device = device.or_else(|| activity.and_then(|_| ids(event).device.or(plain(event.pid).parse().ok())));
            if activity == Some(Activity::Communication) && words::is_library_kernel(name) {
                let entry = entry(job, rank, &trace.about, event, &host);
                job.entries.push(Entry { gpu: Some(*interval), ..entry });
            }
            let on_gpu = activity.is_some() || category.starts_with("gpu_");
            let lane =
                format!("{} {}", if on_gpu { "stream" } else { "CPU" }, plain(event.tid).trim_start_matches("stream "));
            let arguments = event.args.map(|raw| raw.get()).filter(|raw| raw.starts_with('{')).map(Box::from);
            events.push(Event { lane, on_gpu, activity, name: name.to_owned(), interval: *interval, arguments });
        }

        let data = job.ranks.entry(rank).or_default();
        data.host = data.host.take().or_else(|| text(trace.about.get("host_name")));
        if data.clock.is_empty() {
            data.clock = data.host.clone().unwrap_or_else(|| format!("rank {rank}"));
        }
        let properties = trace.about.get("deviceProperties").and_then(Value::as_array).into_iter().flatten();
        let model = { properties }.find(|each| each["id"].as_i64() == device).and_then(|each| text(each.get("name")));
        data.device = data
            .device
            .take()
            .or(device.map(|id| format!("GPU {id}{}", model.map_or(String::new(), |model| format!(": {model}")))));
        data.events.extend(events);
        Ok(())
    }

    pub fn finish(self, job: &mut Job) {
        if self.seen.len() > 1 && job.comms.iter().any(|comm| comm.is_mixed) {
            job.notes.push("The traces don't name their process groups, so operations are matched by order, time and size as if there were one.".to_owned());
        }
    }
}
