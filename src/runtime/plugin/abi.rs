//! The structs of the profiler plugin's ABI, versions 1 to 8, as far as we read them. RCCL only appends to them.
//! tests/plugin/layout.txt pins every offset.

use cclscope_capture::stock::Engine;
use cclscope_capture::{Op, abi::*};
use std::ffi::{CStr, c_char};

// Types of events, which are also the bits of the mask. RCCL and NCCL disagree on bit 15, so we never set it.
const GROUP: u64 = 1;
pub const COLL: u64 = 1 << 1;
pub const P2P: u64 = 1 << 2;
pub const PROXY_OP: u64 = 1 << 3;
pub const PROXY_STEP: u64 = 1 << 4;
pub const KERNEL_CHANNEL: u64 = 1 << 6;
const GROUP_API: u64 = 1 << 8;
const COLL_API: u64 = 1 << 9;
const P2P_API: u64 = 1 << 10;
pub const COPY_ENGINE_COLL: u64 = 1 << 12;

// States of a proxy operation, up to version 3.
pub const OP_SEND_POSTED: u32 = 2;
pub const OP_SEND_DONE: u32 = 3;
pub const OP_RECV_POSTED: u32 = 4;
pub const OP_RECV_DONE: u32 = 5;
// Of a step.
pub const STEP_SEND_POSTED: u32 = 9;
pub const STEP_RECV_POSTED: u32 = 10;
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
    _stream: usize,
    captured: u8,
}

#[repr(C)]
struct P2pApi {
    _func: Text,
    _count: u64,
    _datatype: Text,
    _stream: usize,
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

pub struct Task {
    pub what: Described,
    pub buffers: [usize; 2],
    pub engine: Engine,
    /// 0 if the library doesn't say.
    pub channels: u8,
    /// Up to version 3: the communicator's hash, and the rank in it.
    pub member: Option<(u64, u32)>,
    pub group: u64,
    /// That of a copy-engine collective.
    pub stream: usize,
}

pub enum Event {
    /// Around a thread's outermost group.
    GroupCall,
    /// A send's or a receive's doesn't name its peer.
    Call { what: Option<Described>, captured: bool },
    /// Around the tasks of one kernel.
    Launch,
    Task(Task),
    Channel { channel: u8, ticks: Option<u64> },
    ProxyOp(ProxyOp),
    ProxyStep,
    Other,
}

const UNKNOWN: u8 = u8::MAX;

unsafe fn bytes<'a>(text: Text) -> &'a [u8] {
    // SAFETY: it is a C string if it isn't null.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// The names that the library has for what abi.h numbers. A slice's place in its list is its number.
const OPS: [&[u8]; 10] = [b"Broadcast", b"Reduce", b"AllGather", b"ReduceScatter", b"AllReduce", b"Send", b"Recv", b"AlltoAll", b"Scatter", b"Gather"];
const ALGORITHMS: [&[u8]; 7] = [b"TREE", b"RING", b"COLLNET_DIRECT", b"COLLNET_CHAIN", b"NVLS", b"NVLS_TREE", b"PAT"];
const PROTOCOLS: [&[u8]; 3] = [b"LL", b"LL128", b"SIMPLE"];
/// NCCL has a name for every type but `ncclUint8`.
const DATATYPES: [&[u8]; 12] = [
    b"ncclInt8", b"Unknown", b"ncclInt32", b"ncclUint32", b"ncclInt64", b"ncclUint64", b"ncclFloat16", b"ncclFloat32",
    b"ncclFloat64", b"ncclBfloat16", b"ncclFloat8e4m3", b"ncclFloat8e5m2",
];

#[inline(always)]
unsafe fn number<const N: usize>(names: [&[u8]; N], text: Text) -> u8 {
    // SAFETY: the caller's promise.
    let text = unsafe { bytes(text) };
    names.iter().position(|name| *name == text).map_or(UNKNOWN, |index| index as u8)
}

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
        Task { what, buffers, engine, channels, member: None, group, stream: 0 }
    }

    fn of_p2p(what: Described, buffer: usize, channels: u8, group: u64) -> Task {
        let algorithm = if what.op.is(CCLSCOPE_OP_SEND) { CCLSCOPE_ALGORITHM_SEND } else { CCLSCOPE_ALGORITHM_RECV };
        Task::new(what, [buffer; 2], Engine::Kernel { algorithm: algorithm as u8, protocol: UNKNOWN }, channels, group)
    }

    /// Its count of channels is no good.
    fn named(self, hash: u64, rank: i32) -> Task {
        Task { member: Some((hash, rank as u32)), channels: 0, ..self }
    }
}

impl<Traffic> Coll<Traffic> {
    unsafe fn task(&self, group: u64) -> Task {
        // SAFETY: the caller's promise.
        unsafe {
            let engine = Engine::Kernel { algorithm: number(ALGORITHMS, self.algorithm), protocol: number(PROTOCOLS, self.protocol) };
            Task::new(described(self.func, self.count, self.datatype, self.root), self.buffers, engine, self.channels, group)
        }
    }
}

impl P2p<Text> {
    unsafe fn task(&self, group: u64) -> Task {
        // SAFETY: the caller's promise.
        Task::of_p2p(unsafe { described(self.func, self.count, self.datatype, self.peer) }, self.buffer, self.channels, group)
    }
}

/// The member of a descriptor's union.
unsafe fn body<'a, const VERSION: u8, Body>(descriptor: *const u8) -> &'a Body {
    // SAFETY: the caller's promise. The widths of `type` make no difference to what follows it.
    unsafe {
        match VERSION {
            ..8 => &(*descriptor.cast::<Descriptor<u8, (), Body>>()).body,
            _ => &(*descriptor.cast::<Descriptor<u8, [u64; 2], Body>>()).body,
        }
    }
}

/// The event and its parent's handle. `descriptor` is valid for this version, and so are its strings.
#[inline(always)]
pub unsafe fn decode<const VERSION: u8>(descriptor: *const u8) -> (Event, u64) {
    // SAFETY: the caller's promise, and each member is read only for its type of event.
    unsafe {
        let &Descriptor { kind, parent, rank, .. } = &*descriptor.cast::<Descriptor<u8, (), ()>>();
        let kind = if VERSION < 5 { kind.into() } else { (*descriptor.cast::<Descriptor<u64, (), ()>>()).kind };
        macro_rules! body {
            ($type:ty) => {
                body::<VERSION, $type>(descriptor)
            };
        }
        let event = match (kind, VERSION) {
            (GROUP, _) => Event::Launch,
            (COLL, 1) => {
                let Named { hash, task: coll, .. } = body!(Named<CollV1>);
                let engine = Engine::Kernel { algorithm: coll.algorithm, protocol: coll.protocol };
                let what = described_v1(coll.func, coll.count, coll.datatype, coll.root);
                Event::Task(Task::new(what, coll.buffers, engine, 0, parent).named(*hash, rank))
            }
            (COLL, 2) => Event::Task(body!(Named<Coll<u64>>).task.task(parent).named(body!(Named<()>).hash, rank)),
            (COLL, 3) => Event::Task(body!(Named<Coll<()>>).task.task(parent).named(body!(Named<()>).hash, rank)),
            (COLL, 4) => Event::Task(body!(Coll<()>).task(parent)),
            (COLL, _) => {
                let Grouped { task, group } = body!(Grouped<Coll<()>>);
                let task = task.task(*group);
                let is_symmetric = VERSION >= 7 && body!(CollV7).is_symmetric != 0;
                Event::Task(if is_symmetric { Task { engine: Engine::SymmetricKernel, ..task } } else { task })
            }
            (P2P, 1) => {
                let Named { hash, task: p2p, .. } = body!(Named<P2p<u8>>);
                let what = described_v1(p2p.func, p2p.count, p2p.datatype, p2p.peer);
                Event::Task(Task::of_p2p(what, p2p.buffer, 0, parent).named(*hash, rank))
            }
            (P2P, 2 | 3) => Event::Task(body!(Named<P2p<Text>>).task.task(parent).named(body!(Named<()>).hash, rank)),
            (P2P, 4) => Event::Task(body!(P2p<Text>).task(parent)),
            (P2P, _) => Event::Task(body!(P2p<Text>).task(body!(Grouped<P2p<Text>>).group)),
            (PROXY_OP, _) => Event::ProxyOp(*body!(ProxyOp)),
            (PROXY_STEP, 4..) => Event::ProxyStep,
            (KERNEL_CHANNEL, 3) => Event::Channel { channel: *body!(u8), ticks: None },
            (KERNEL_CHANNEL, 4..) => Event::Channel { channel: body!(KernelChannel).channel, ticks: Some(body!(KernelChannel).ticks) },
            (GROUP_API, _) => Event::GroupCall,
            (COLL_API, _) => {
                let call = body!(CollApi);
                Event::Call { what: Some(described(call.func, call.count, call.datatype, call.root)), captured: call.captured != 0 }
            }
            (P2P_API, _) => Event::Call { what: None, captured: body!(P2pApi).captured != 0 },
            (COPY_ENGINE_COLL, 6..) => {
                let coll = body!(CopyEngineColl);
                let what = described(coll.func, coll.count, coll.datatype, coll.root);
                Event::Task(Task { stream: coll.stream, ..Task::new(what, coll.buffers, Engine::CopyEngine, 0, 0) })
            }
            _ => Event::Other,
        };
        (event, parent)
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
            let value = if version < 8 { offset_of!(StateArguments<()>, value) } else { offset_of!(StateArguments<[u64; 2]>, value) };
            let members: &[_] = if version < 4 { &["proxyOp.transSize"] } else { &["proxyStep.transSize", "kernelCh.pTimer"] };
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
            lines.extend([format!("{version} coll.sendBuff {first} 8"), format!("{version} coll.recvBuff {} 8", first + 8)]);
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
        fields!(lines, 5..=8, "collApi", CollApi: "func" func, "count" count, "datatype" datatype, "root" root, "graphCaptured" captured);
        fields!(lines, 5..=8, "p2pApi", P2pApi: "graphCaptured" captured);
        fields!(lines, 6..=8, "ceColl", CopyEngineColl: "func" func, "count" count, "root" root, "datatype" datatype, "stream" stream);
        if std::env::var_os("DUMP").is_some() { lines.iter().for_each(|line| println!("L {line}")); }
        let pinned = include_str!("../../../tests/plugin/layout.txt").lines().filter(|line| !line.starts_with('#'));
        assert_eq!(lines, pinned.map(str::to_owned).collect());
    }
}
