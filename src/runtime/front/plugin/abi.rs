//! The structs of the profiler plugin's ABI, versions 1 to 8, as far as we read them. RCCL only appends to them.
//! tests/plugin/layout.txt pins every offset.

use cclscope_capture::stock::Engine;
use cclscope_capture::{Op, Ticks, abi::*};
use std::ffi::c_char;

// The versions of the ABI that brought what we use.
/// NCCL 2.26 tells of each channel's works.
pub const FIRST_WITH_CHANNELS: u8 = 3;
/// NCCL 2.27 adds the GPU's time to those, gives each network step its own size, and names a communicator at its start.
pub const FIRST_WITH_CHANNEL_TIMES: u8 = 4;
pub const FIRST_WITH_STEP_SIZES: u8 = 4;
const FIRST_WITH_IDENTITY: u8 = 4;
/// NCCL 2.28 tells of each call, and of each kernel's launch with its stream.
pub const FIRST_WITH_CALLS: u8 = 5;
pub const FIRST_WITH_LAUNCHES: u8 = 5;
/// NCCL 2.29 tells of collectives on the copy engines, and may run a group's broadcasts as one work.
pub const FIRST_WITH_COPY_ENGINES: u8 = 6;
pub const FIRST_WITH_FUSED_BROADCASTS: u8 = 6;

// Types of events, which are also the bits of the mask. RCCL and NCCL disagree on bit 15, so we never set it.
pub const GROUP: u64 = 1;
pub const COLL: u64 = 1 << 1;
pub const P2P: u64 = 1 << 2;
pub const PROXY_OP: u64 = 1 << 3;
pub const PROXY_STEP: u64 = 1 << 4;
pub const KERNEL_CHANNEL: u64 = 1 << 6;
pub const GROUP_API: u64 = 1 << 8;
pub const COLL_API: u64 = 1 << 9;
pub const P2P_API: u64 = 1 << 10;
pub const KERNEL_LAUNCH: u64 = 1 << 11;
pub const COPY_ENGINE_COLL: u64 = 1 << 12;

// States of a proxy operation, up to version 3. The one left out, here and below, is that of a posted receive.
pub const OP_SEND_WAITING: u32 = 0;
pub const OP_SEND_POSTED: u32 = 2;
pub const OP_SEND_DONE: u32 = 3;
pub const OP_RECV_DONE: u32 = 5;
// Of a step.
pub const STEP_SEND_POSTED: u32 = 9;
pub const STEP_RECV_DONE: u32 = 11;
pub const KERNEL_CHANNEL_END: u32 = 22;

type Text = *const c_char;

/// `type` has 8 bits up to version 4, and the bytes after it are undefined. `Times` is version 8's.
#[repr(C)]
struct Descriptor<Kind, Times, Body> {
    kind: Kind,
    parent: u64,
    rank: i32,
    /// The union is aligned as a pointer is.
    _align: [usize; 0],
    times: Times,
    body: Body,
}

#[repr(C)]
struct CollV1 {
    _seq: u64,
    func: u8,
    buffers: [usize; 2],
    count: u64,
    root: i32,
    datatype: u8,
    _reduction: u32,
    _traffic: u64,
    _most_channels: u8,
    _warps: u8,
    algorithm: u8,
    protocol: u8,
}

/// `Traffic` is version 2's. Before version 4, `channels` is only the most that it may use.
#[repr(C)]
struct Coll<Traffic> {
    _seq: u64,
    func: Text,
    buffers: [usize; 2],
    count: u64,
    root: i32,
    datatype: Text,
    _traffic: Traffic,
    channels: u8,
    _warps: u8,
    algorithm: Text,
    protocol: Text,
}

/// Up to version 3, a task names its communicator.
#[repr(C)]
struct Named<T> {
    _name: Text,
    hash: u64,
    task: T,
}

/// From version 5 a task's parent is its call, and its group comes after the rest.
#[repr(C)]
struct Grouped<T> {
    task: T,
    group: u64,
}

#[repr(C)]
struct CollV7 {
    coll: Grouped<Coll<()>>,
    _variant: Text,
    is_symmetric: u8,
}

/// `Word` is a number in version 1, and text later. `channels` is there from version 4.
#[repr(C)]
struct P2p<Word> {
    func: Word,
    buffer: usize,
    datatype: Word,
    count: u64,
    peer: i32,
    channels: u8,
}

#[repr(C)]
struct CollApi {
    func: Text,
    count: u64,
    datatype: Text,
    root: i32,
    stream: usize,
    captured: u8,
}

#[repr(C)]
struct P2pApi {
    _func: Text,
    _count: u64,
    _datatype: Text,
    stream: usize,
    captured: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProxyOp {
    pub pid: u32,
    pub channel: u8,
    pub peer: i32,
    pub steps: i32,
    _chunk: i32,
    pub is_send: i32,
}

#[repr(C)]
struct KernelLaunch {
    stream: usize,
}

/// `ticks` is there from version 4.
#[repr(C)]
struct KernelChannel {
    channel: u8,
    ticks: u64,
}

#[repr(C)]
struct CopyEngineColl {
    _seq: u64,
    func: Text,
    buffers: [usize; 2],
    count: u64,
    root: i32,
    datatype: Text,
    _strategy: Text,
    _syncs: u8,
    _batches: [u32; 3],
    stream: usize,
}

/// Of all that a state's arguments hold, we need the first word: a size or a time.
#[repr(C)]
struct StateArguments<Times> {
    times: Times,
    value: u64,
}

/// An operation as the library describes it.
#[derive(Clone, Copy)]
pub struct Described {
    pub op: Op,
    pub count: u64,
    pub datatype: u8,
    /// Or the root.
    pub peer: i32,
}

/// A call of the library's API.
#[derive(Clone, Copy)]
pub struct ApiCall {
    /// None for a send or a receive, whose peer the library doesn't tell.
    pub what: Option<Described>,
    pub stream: usize,
    /// It goes into a graph.
    pub captured: bool,
}

/// Which rank of which communicator a context is for.
#[derive(Clone, Copy)]
pub struct Identity {
    pub hash: u64,
    pub rank: u32,
    /// 0 if the library doesn't say.
    pub size: u32,
}

pub struct Task {
    pub what: Described,
    pub buffers: [usize; 2],
    pub engine: Engine,
    /// 0 if the library doesn't say.
    pub channels: u8,
    pub group: u64,
    /// That of a copy-engine collective.
    pub stream: usize,
}

const UNKNOWN: u8 = u8::MAX;

/// A name's last eight bytes, which tell all of these apart and are quick to compare.
const fn keys<const N: usize>(names: [&str; N]) -> [u64; N] {
    let mut keys = [0; N];
    let mut index = 0;
    while index < N {
        let name = names[index].as_bytes();
        let mut at = 0;
        while at < name.len() {
            keys[index] = keys[index] << 8 | name[at] as u64;
            at += 1;
        }
        index += 1;
    }
    keys
}

// The library's names for what abi.h numbers, in the order of those numbers.
const OPS: [u64; 10] = keys([
    "Broadcast",
    "Reduce",
    "AllGather",
    "ReduceScatter",
    "AllReduce",
    "Send",
    "Recv",
    "AlltoAll",
    "Scatter",
    "Gather",
]);
const ALGORITHMS: [u64; 7] = keys(["TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"]);
const PROTOCOLS: [u64; 3] = keys(["LL", "LL128", "SIMPLE"]);
/// NCCL has a name for every type but `ncclUint8`.
const DATATYPES: [u64; 12] = keys([
    "ncclInt8",
    "Unknown",
    "ncclInt32",
    "ncclUint32",
    "ncclInt64",
    "ncclUint64",
    "ncclFloat16",
    "ncclFloat32",
    "ncclFloat64",
    "ncclBfloat16",
    "ncclFloat8e4m3",
    "ncclFloat8e5m2",
]);

/// `text` is a C string, or null.
#[inline(always)]
unsafe fn number<const N: usize>(names: [u64; N], mut text: Text) -> u8 {
    let mut key = 0;
    // SAFETY: it stops at the string's end.
    while let Some(byte @ 1..) = unsafe { text.cast::<u8>().as_ref() }.copied() {
        key = key << 8 | u64::from(byte);
        text = text.wrapping_add(1);
    }
    names.iter().position(|&name| name == key).map_or(UNKNOWN, |index| index as u8)
}

#[inline(always)]
unsafe fn described(func: Text, count: u64, datatype: Text, peer: i32) -> Described {
    // SAFETY: the caller's promise.
    unsafe { Described { op: Op(number(OPS, func)), count, datatype: number(DATATYPES, datatype), peer } }
}

/// Version 1 has NCCL's own numbers, in which one for send-and-receive comes before the two.
fn described_v1(func: u8, count: u64, datatype: u8, peer: i32) -> Described {
    let op = match func {
        0..=4 => func,
        6 | 7 => func - 1,
        _ => UNKNOWN,
    };
    Described { op: Op(op), count, datatype, peer }
}

impl Task {
    fn new(what: Described, buffers: [usize; 2], engine: Engine, channels: u8, group: u64) -> Task {
        Task { what, buffers, engine, channels, group, stream: 0 }
    }

    fn of_p2p(what: Described, buffer: usize, channels: u8, group: u64) -> Task {
        let algorithm = if what.op.is(CCLSCOPE_OP_SEND) { CCLSCOPE_ALGORITHM_SEND } else { CCLSCOPE_ALGORITHM_RECV };
        Task::new(what, [buffer; 2], Engine::Kernel { algorithm: algorithm as u8, protocol: UNKNOWN }, channels, group)
    }
}

impl<Traffic> Coll<Traffic> {
    #[inline(always)]
    unsafe fn task(&self, group: u64) -> Task {
        // SAFETY: the caller's promise.
        unsafe {
            let engine = Engine::Kernel {
                algorithm: number(ALGORITHMS, self.algorithm),
                protocol: number(PROTOCOLS, self.protocol),
            };
            Task::new(
                described(self.func, self.count, self.datatype, self.root),
                self.buffers,
                engine,
                self.channels,
                group,
            )
        }
    }
}

impl P2p<Text> {
    #[inline(always)]
    unsafe fn task(&self, group: u64) -> Task {
        // SAFETY: the caller's promise.
        Task::of_p2p(
            unsafe { described(self.func, self.count, self.datatype, self.peer) },
            self.buffer,
            self.channels,
            group,
        )
    }
}

/// An event that is starting. Each method is for the types of event that it names.
#[derive(Clone, Copy)]
pub struct Event<const VERSION: u8>(*const u8);

impl<const VERSION: u8> Event<VERSION> {
    /// `descriptor` is null, or valid for this version and so are its strings.
    pub unsafe fn new(descriptor: *const u8) -> Option<Self> {
        (!descriptor.is_null()).then_some(Event(descriptor))
    }

    fn head<Kind>(&self) -> &Descriptor<Kind, (), ()> {
        // SAFETY: the promise to `new`. The width of `type` makes no difference to what follows it.
        unsafe { &*self.0.cast() }
    }

    /// The member of the union.
    fn body<Body>(&self) -> &Body {
        // SAFETY: the promise to `new`, and each member is asked for only for its type of event.
        unsafe {
            match VERSION {
                ..8 => &(*self.0.cast::<Descriptor<u8, (), Body>>()).body,
                _ => &(*self.0.cast::<Descriptor<u8, [u64; 2], Body>>()).body,
            }
        }
    }

    pub fn kind(self) -> u64 {
        if VERSION < FIRST_WITH_CALLS { self.head::<u8>().kind.into() } else { self.head::<u64>().kind }
    }

    pub fn parent(self) -> u64 {
        self.head::<u8>().parent
    }

    /// `COLL_API` or `P2P_API`.
    #[inline(always)]
    pub fn call(self) -> ApiCall {
        if self.kind() == P2P_API {
            let call = self.body::<P2pApi>();
            return ApiCall { what: None, stream: call.stream, captured: call.captured != 0 };
        }
        let call = self.body::<CollApi>();
        // SAFETY: the promise to `new`.
        let what = unsafe { described(call.func, call.count, call.datatype, call.root) };
        ApiCall { what: Some(what), stream: call.stream, captured: call.captured != 0 }
    }

    /// `COLL`, `P2P` or `COPY_ENGINE_COLL`.
    #[inline(always)]
    pub fn task(self) -> Task {
        let parent = self.parent();
        // SAFETY: the promise to `new`.
        let task = unsafe {
            match (self.kind(), VERSION) {
                (COLL, 1) => {
                    let coll = &self.body::<Named<CollV1>>().task;
                    let engine = Engine::Kernel { algorithm: coll.algorithm, protocol: coll.protocol };
                    Task::new(
                        described_v1(coll.func, coll.count, coll.datatype, coll.root),
                        coll.buffers,
                        engine,
                        0,
                        parent,
                    )
                }
                (COLL, 2) => self.body::<Named<Coll<u64>>>().task.task(parent),
                (COLL, 3) => self.body::<Named<Coll<()>>>().task.task(parent),
                (COLL, 4) => self.body::<Coll<()>>().task(parent),
                (COLL, _) => {
                    let Grouped { task, group } = self.body::<Grouped<Coll<()>>>();
                    let is_symmetric = VERSION >= 7 && self.body::<CollV7>().is_symmetric != 0;
                    let task = task.task(*group);
                    if is_symmetric { Task { engine: Engine::SymmetricKernel, ..task } } else { task }
                }
                (_, 1) => {
                    let p2p = &self.body::<Named<P2p<u8>>>().task;
                    Task::of_p2p(described_v1(p2p.func, p2p.count, p2p.datatype, p2p.peer), p2p.buffer, 0, parent)
                }
                (_, 2 | 3) => self.body::<Named<P2p<Text>>>().task.task(parent),
                (_, 4) => self.body::<P2p<Text>>().task(parent),
                (P2P, _) => self.body::<P2p<Text>>().task(self.body::<Grouped<P2p<Text>>>().group),
                _ => {
                    let coll = self.body::<CopyEngineColl>();
                    let what = described(coll.func, coll.count, coll.datatype, coll.root);
                    Task { stream: coll.stream, ..Task::new(what, coll.buffers, Engine::CopyEngine, 0, 0) }
                }
            }
        };
        if VERSION < FIRST_WITH_CHANNEL_TIMES { Task { channels: 0, ..task } } else { task }
    }

    /// `COLL` or `P2P`, which name their communicator up to version 3. None for other events and versions.
    pub fn identity(self) -> Option<Identity> {
        let is_named = VERSION < FIRST_WITH_IDENTITY && matches!(self.kind(), COLL | P2P);
        is_named.then(|| Identity { hash: self.body::<Named<()>>().hash, rank: self.head::<u8>().rank as u32, size: 0 })
    }

    /// `KERNEL_CHANNEL`.
    pub fn channel(self) -> u8 {
        *self.body()
    }

    /// `KERNEL_CHANNEL`.
    pub fn channel_time(self) -> Option<Ticks> {
        (VERSION >= FIRST_WITH_CHANNEL_TIMES).then(|| Ticks(self.body::<KernelChannel>().ticks))
    }

    /// `KERNEL_LAUNCH`.
    pub fn stream(self) -> usize {
        self.body::<KernelLaunch>().stream
    }

    /// `PROXY_OP`.
    pub fn proxy_op(self) -> ProxyOp {
        *self.body()
    }
}

/// `arguments` is null, or valid for this version.
pub unsafe fn state_value<const VERSION: u8>(arguments: *const u8) -> Option<u64> {
    // SAFETY: the caller's promise.
    unsafe {
        match VERSION {
            ..8 => Some(arguments.cast::<StateArguments<()>>().as_ref()?.value),
            _ => Some(arguments.cast::<StateArguments<[u64; 2]>>().as_ref()?.value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;
    use std::mem::offset_of;

    /// Our offset and size for the fields of a member of the union, as the lines of layout.txt.
    macro_rules! fields {
        ($lines:ident, $versions:expr, $member:literal, $type:ty: $($name:literal $($field:ident).+),*) => {
            for version in $versions {
                let body = if version < 8 { offset_of!(Descriptor<u8, (), $type>, body) } else { offset_of!(Descriptor<u64, [u64; 2], $type>, body) };
                $($lines.insert(format!(
                    "{version} {}.{} {} {}", $member, $name, body + offset_of!($type, $($field).+), size_of_field(|all: &$type| &all.$($field).+)
                ));)*
            }
        };
    }

    fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
        size_of::<F>()
    }

    #[test]
    fn every_field_is_where_the_real_headers_have_it() {
        let mut lines = BTreeSet::new();
        for version in 1..=8 {
            type Head = Descriptor<u8, (), ()>;
            lines.insert(format!("{version} type 0 {}", if version < 5 { 1 } else { 8 }));
            lines.insert(format!("{version} parentObj {} 8", offset_of!(Head, parent)));
            lines.insert(format!("{version} rank {} 4", offset_of!(Head, rank)));
            let value = if version < 8 {
                offset_of!(StateArguments<()>, value)
            } else {
                offset_of!(StateArguments<[u64; 2]>, value)
            };
            let members: &[_] =
                if version < 4 { &["proxyOp.transSize"] } else { &["proxyStep.transSize", "kernelCh.pTimer"] };
            lines.extend(members.iter().map(|member| format!("{version} state.{member} {value} 8")));
        }
        fields!(lines, 1..=1, "coll", Named<CollV1>: "commHash" hash, "func" task.func, "count" task.count, "root" task.root,
            "datatype" task.datatype, "algo" task.algorithm, "proto" task.protocol);
        fields!(lines, 2..=2, "coll", Named<Coll<u64>>: "commHash" hash, "func" task.func, "count" task.count, "root" task.root,
            "datatype" task.datatype, "algo" task.algorithm, "proto" task.protocol);
        fields!(lines, 3..=3, "coll", Named<Coll<()>>: "commHash" hash, "func" task.func, "count" task.count, "root" task.root,
            "datatype" task.datatype, "algo" task.algorithm, "proto" task.protocol);
        fields!(lines, 4..=8, "coll", Coll<()>: "func" func, "count" count, "root" root, "datatype" datatype,
            "nChannels" channels, "algo" algorithm, "proto" protocol);
        fields!(lines, 5..=8, "coll", Grouped<Coll<()>>: "parentGroup" group);
        fields!(lines, 7..=8, "coll", CollV7: "isSymColl" is_symmetric);
        for version in 1..=8 {
            let first = match version {
                1 => offset_of!(Descriptor<u8, (), Named<CollV1>>, body.task.buffers),
                2 | 3 => offset_of!(Descriptor<u8, (), Named<Coll<()>>>, body.task.buffers),
                8 => offset_of!(Descriptor<u8, [u64; 2], Coll<()>>, body.buffers),
                _ => offset_of!(Descriptor<u8, (), Coll<()>>, body.buffers),
            };
            lines.extend([
                format!("{version} coll.sendBuff {first} 8"),
                format!("{version} coll.recvBuff {} 8", first + 8),
            ]);
        }
        fields!(lines, 1..=1, "p2p", Named<P2p<u8>>: "commHash" hash, "func" task.func, "buff" task.buffer,
            "datatype" task.datatype, "count" task.count, "peer" task.peer);
        fields!(lines, 2..=3, "p2p", Named<P2p<Text>>: "commHash" hash, "func" task.func, "buff" task.buffer,
            "datatype" task.datatype, "count" task.count, "peer" task.peer);
        fields!(lines, 4..=8, "p2p", P2p<Text>: "func" func, "buff" buffer, "datatype" datatype, "count" count, "peer" peer, "nChannels" channels);
        fields!(lines, 5..=8, "p2p", Grouped<P2p<Text>>: "parentGroup" group);
        fields!(lines, 1..=8, "proxyOp", ProxyOp: "pid" pid, "channelId" channel, "peer" peer, "nSteps" steps, "isSend" is_send);
        fields!(lines, 3..=8, "kernelCh", KernelChannel: "channelId" channel);
        fields!(lines, 4..=8, "kernelCh", KernelChannel: "pTimer" ticks);
        fields!(lines, 5..=8, "collApi", CollApi: "func" func, "count" count, "datatype" datatype, "root" root, "stream" stream,
            "graphCaptured" captured);
        fields!(lines, 5..=8, "p2pApi", P2pApi: "stream" stream, "graphCaptured" captured);
        fields!(lines, 5..=8, "kernelLaunch", KernelLaunch: "stream" stream);
        fields!(lines, 6..=8, "ceColl", CopyEngineColl: "func" func, "count" count, "root" root, "datatype" datatype, "stream" stream);
        let pinned = include_str!("../../../../tests/plugin/layout.txt").lines().filter(|line| !line.starts_with('#'));
        assert_eq!(lines, pinned.map(str::to_owned).collect());
    }
}
