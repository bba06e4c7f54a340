//! A library's kernel as an operation, from what the host's spans around its launch say.

use super::parse::{self, Class, Ids, Timed};
use crate::import::words::{self, whole};
use crate::model::job::{Entry, Interval, Job, Kind, Series, Source, UNKNOWN_OP};
use cclscope_capture::abi;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value};

const NO_GROUP: &str = "unknown";

/// A span on the host that describes a collective.
struct Annotation<'a> {
    event: &'a parse::Event<'a>,
    interval: Interval,
}

/// What ties a kernel to the host.
#[derive(Default)]
pub struct Host<'a> {
    /// By correlation: the thread, and when.
    launches: FxHashMap<i64, (&'a str, Interval)>,
    /// By thread, in order of their start.
    annotations: FxHashMap<&'a str, Vec<Annotation<'a>>>,
    by_external_id: FxHashMap<i64, (&'a str, Interval)>,
}

pub fn text(value: Option<&Value>) -> Option<String> {
    value.filter(|value| !value.is_null()).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl<'a> Host<'a> {
    pub fn new(spans: &'a [Timed<'a>]) -> Host<'a> {
        let mut host = Host::default();
        for Timed { event, class, interval } in spans {
            let name = event.name();
            if *class == Class::Launch {
                host.launches.extend(event.ids().correlation.map(|id| (id, (event.thread(), *interval))));
            } else if !class.is_on_gpu() && (name.starts_with("nccl:") || name == "record_param_comms") {
                host.annotations.entry(event.thread()).or_default().push(Annotation { event, interval: *interval });
                host.by_external_id.extend(event.ids().external.map(|id| (id, (event.thread(), *interval))));
            }
        }
        host
    }

    /// The thread that launched a kernel, and when.
    pub fn launch(&self, ids: &Ids) -> Option<(&'a str, Interval)> {
        self.launches.get(&ids.correlation?).copied()
    }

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

pub fn entry(job: &mut Job, rank: u32, about: &Map<String, Value>, kernel: &parse::Event, host: &Host) -> Entry {
    let (annotations, launch) = host.around(&kernel.ids());
    let named = annotations.iter().find(|each| each.event.name() != "record_param_comms");
    let (mut arguments, tensor) = (kernel.arguments(), named.and_then(|named| tensor(&named.event.arguments())));
    for (key, value) in annotations.iter().flat_map(|each| each.event.arguments()) {
        arguments.entry(key).or_insert(value);
    }
    let (kernel_name, get) = (kernel.name(), |key: &str| arguments.get(key));
    let names = [
        text(get("Collective name")),
        named.map(|named| named.event.name().to_owned()),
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
    known.role = known.description.as_deref().and_then(words::role);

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
    // Sends and receives are counted for the group, not for the pair.
    let seq = whole(get("Seq")).filter(|_| !op.is_p2p() && group.is_some());
    let kind = Kind {
        series: Series { comm, pair, op: None },
        op,
        bytes: count.zip(datatype).and_then(|(count, (_, size))| count.checked_mul(size)),
        datatype: datatype.map(|(name, _)| name),
        peer,
        links: get("grid").and_then(|grid| whole(grid.get(0))).map(|blocks| blocks as u32),
        ..Kind::default()
    };
    Entry { call: annotations.last().map(|outermost| outermost.interval).or(launch), ..Entry::new(rank, seq, kind) }
}
