//! A library's kernels as operations, from what the host's spans around their launches say.

use super::event::{Class, TraceSpan};
use super::host::{HostSide, PARAMETERS_ANNOTATION, stream_of, thread_of};
use super::parse::Trace;
use crate::input::json::Raw;
use crate::input::parsed::Parsed;
use crate::input::ranks::{RankList, RankLists, global_rank};
use crate::input::{kernels, words};
use crate::model::{Entry, Kind, LocalTime, Op, Pair, Rank, Series, datatype, op};
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::sync::Arc;

/// The name of the communicator that stands for all process groups, in a trace that doesn't name them.
const UNNAMED_GROUP: &str = "unknown";

/// An operation in a file whose rank may not be known yet.
pub struct TracedOperation {
    /// It lacks its rank and its series.
    entry: Entry<LocalTime>,
    group: ProcessGroup,
}

/// What one operation says about its process group.
struct ProcessGroup {
    name: Option<String>,
    description: Option<String>,
    size: Option<u32>,
    members: Option<RankList>,
}

impl TracedOperation {
    pub fn add_to(self, parsed: &mut Parsed, rank: Rank) {
        let TracedOperation { mut entry, group } = self;
        let comm = parsed.comms.named(group.name.as_deref().unwrap_or(UNNAMED_GROUP));
        if let Some(members) = &group.members {
            parsed.comms.add_members(comm, members);
        }
        let info = &mut parsed.comms[comm];
        info.members.insert(rank);
        info.size = info.size.or(group.size);
        info.is_mixed = group.name.is_none();
        if info.description.is_none() {
            info.role = group.description.as_deref().and_then(words::role);
            info.description = group.description;
        }

        let peer = entry.peer.map_or(Pair::UNKNOWN_END, |peer| peer.0);
        let pair = entry.op.is_p2p().then(|| Pair::of(entry.op, rank.0, peer));
        Arc::make_mut(&mut entry.kind).series = Series { comm, pair, op: None };
        parsed.entries.push(Entry { rank, ..entry });
    }
}

/// What a trace's `distributedInfo` says.
#[derive(Default)]
pub struct Distributed<'a> {
    pub rank: Option<Rank>,
    world_size: Option<Raw<'a>>,
    /// By the names of the process groups.
    members: FxHashMap<Option<Cow<'a, str>>, Option<RankList>>,
}

impl<'a> Distributed<'a> {
    pub fn new(trace: &Trace<'a>, lists: &RankLists) -> Distributed<'a> {
        let mut distributed = Distributed::default();
        for (key, value) in trace.about("distributedInfo").unwrap_or_default().members() {
            match key {
                "rank" => distributed.rank = value.whole().and_then(|rank| rank.try_into().ok()).map(Rank),
                "world_size" => distributed.world_size = Some(value),
                "pg_config" => {
                    for config in value.items() {
                        let name = config.member("pg_name").and_then(Raw::text);
                        distributed.members.entry(name).or_insert_with(|| rank_list(config.member("ranks")?, lists));
                    }
                }
                _ => {}
            }
        }
        distributed
    }
}

/// PyTorch writes a list as JSON, or as a string that holds the JSON.
fn rank_list(list: Raw, lists: &RankLists) -> Option<RankList> {
    if list.0.starts_with('"') { lists.parse(&list.text()?) } else { lists.parse(list.0) }
}

pub fn operations(
    spans: &[&TraceSpan],
    host: &HostSide,
    distributed: &Distributed,
    lists: &RankLists,
) -> Vec<TracedOperation> {
    let kernels = spans.iter().filter(|span| {
        span.class == Class::Kernel && kernels::communication(&span.name).is_some_and(|kernel| kernel.is_nccl)
    });
    kernels.map(|kernel| LibraryKernel::new(kernel, host).operation(distributed, lists)).collect()
}

/// A library's kernel, with the host's spans that describe it.
struct LibraryKernel<'a> {
    kernel: &'a TraceSpan<'a>,
    launch: Option<&'a TraceSpan<'a>>,
    /// Innermost first.
    annotations: Vec<&'a TraceSpan<'a>>,
    /// The kernel's arguments, and then those of its annotations.
    arguments: Vec<(&'a str, Raw<'a>)>,
}

/// The first input of an `nccl:` annotation.
struct Tensor<'a> {
    elements: u64,
    datatype: Cow<'a, str>,
}

impl<'a> LibraryKernel<'a> {
    fn new(kernel: &'a TraceSpan<'a>, host: &HostSide<'a>) -> LibraryKernel<'a> {
        let launch = host.launch_of(kernel).or_else(|| host.annotation_of(kernel));
        let annotations = launch.map(|launch| host.annotations_around(launch)).unwrap_or_default();
        let arguments = [kernel].iter().chain(&annotations).flat_map(|span| span.arguments.members()).collect();
        LibraryKernel { kernel, launch, annotations, arguments }
    }

    fn argument(&self, key: &str) -> Option<Raw<'a>> {
        self.arguments.iter().find(|argument| argument.0 == key).map(|&(_, value)| value)
    }

    fn text(&self, key: &str) -> Option<Cow<'a, str>> {
        self.argument(key)?.text()
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.argument(key)?.whole()
    }

    fn nccl_annotation(&self) -> Option<&'a TraceSpan<'a>> {
        self.annotations.iter().copied().find(|annotation| annotation.name != PARAMETERS_ANNOTATION)
    }

    fn tensor(&self) -> Option<Tensor<'a>> {
        let arguments = self.nccl_annotation()?.arguments;
        let shape: Vec<u64> = serde_json::from_str(arguments.member("Input Dims")?.items().next()?.0).ok()?;
        Some(Tensor {
            elements: shape.into_iter().try_fold(1, u64::checked_mul)?,
            datatype: arguments.member("Input type")?.items().next()?.text()?,
        })
    }

    fn op(&self) -> Op {
        let collective = self.text("Collective name");
        let annotation = self.nccl_annotation().map(|annotation| &*annotation.name);
        let function = self.kernel.name.split('(').next();
        let names = [collective.as_deref(), annotation, function].into_iter().flatten();
        names.map(words::op).find(|&op| op != op::UNKNOWN).unwrap_or(op::UNKNOWN)
    }

    fn group(&self, distributed: &Distributed<'a>, lists: &RankLists) -> ProcessGroup {
        let name = self.text("Process Group Name");
        let listed = self.argument("Process Group Ranks").and_then(|list| rank_list(list, lists));
        ProcessGroup {
            description: self.text("Process Group Description").map(Cow::into_owned),
            size: self.argument("Group size").or(distributed.world_size).and_then(Raw::whole).map(|size| size as u32),
            members: listed.or_else(|| distributed.members.get(&name)?.clone()),
            name: name.map(Cow::into_owned),
        }
    }

    /// The operation's size in elements, as nccl-tests counts it.
    fn elements(&self, op: Op, group_size: Option<u32>, of_tensor: Option<u64>) -> Option<u64> {
        let read = self.number("In msg nelems");
        let written = self.number("Out msg nelems");
        match op {
            op::ALL_GATHER | op::GATHER => on_all_ranks(read.or(of_tensor), group_size).or(written),
            op::SCATTER => on_all_ranks(written, group_size),
            op::RECV => read.max(written).or(of_tensor),
            _ => read.or(of_tensor),
        }
    }

    fn peer(&self, op: Op, group: &ProcessGroup) -> Option<Rank> {
        let in_group = match op {
            op::SEND => self.number("Dst Rank")?,
            op::RECV => self.number("Src Rank")?,
            _ => return None,
        };
        global_rank(in_group, group.members.as_ref())
    }

    fn blocks(&self) -> Option<u32> {
        self.argument("grid")?.items().next()?.whole().map(|blocks| blocks as u32)
    }

    fn operation(&self, distributed: &Distributed<'a>, lists: &RankLists) -> TracedOperation {
        let op = self.op();
        let group = self.group(distributed, lists);
        let tensor = self.tensor();
        let elements = self.elements(op, group.size, tensor.as_ref().map(|tensor| tensor.elements));
        let datatype =
            self.text("dtype").or(tensor.map(|tensor| tensor.datatype)).and_then(|name| datatype::named(&name));
        let kind = Kind {
            op,
            bytes: elements.zip(datatype).and_then(|(elements, datatype)| elements.checked_mul(datatype.bytes)),
            datatype: datatype.map(|datatype| datatype.name),
            peer: self.peer(op, &group),
            links: self.blocks(),
            ..Kind::default()
        };
        // PyTorch numbers sends and receives for the whole group, and not for each pair.
        let seq = self.number("Seq").filter(|_| !op.is_p2p() && group.name.is_some());
        let outermost = self.annotations.last().copied().or(self.launch);
        let entry = Entry {
            call: outermost.map(|span| span.interval),
            gpu: Some(self.kernel.interval),
            stream: stream_of(self.kernel),
            thread: self.launch.and_then(thread_of),
            ..Entry::new(Rank::default(), seq, kind)
        };
        TracedOperation { entry, group }
    }
}

fn on_all_ranks(elements: Option<u64>, ranks: Option<u32>) -> Option<u64> {
    elements?.checked_mul(ranks?.into())
}
