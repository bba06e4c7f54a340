//! The public functions of NCCL and RCCL that we stand in for, and what each of them asks.
#![allow(non_snake_case, non_camel_case_types, clippy::too_many_arguments, clippy::enum_variant_names)]

use super::admitted::{Count, Request};
use super::dispatch::{Entry, forward};
use super::launch::GroupEnd;
use crate::front::watchlist::{Creation, Library, Origin, SLOTS, Status, Symbol};
use cclscope_capture::abi::*;
use cclscope_capture::stock::Function;
use std::ffi::CStr;

const NO_PEER: i32 = -1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

/// Each function is made once for each slot of a library. That of the first slot is also exported under its name.
macro_rules! interpose {
    ($(fn $name:ident($($argument:ident: $type:ty),*) => $entry:expr;)*) => {
        /// Gives each function its index in `NAMES`.
        enum Index { $($name),* }

        pub const NAMES: &[&CStr] = &[$(c_string(concat!(stringify!($name), "\0"))),*];

        const _: () = assert!(NAMES.len() <= Symbol::MOST);

        /// The address of the function with this index in `NAMES`.
        pub fn wrapper(symbol: usize, slot: usize) -> usize {
            const ALL: &[[*const (); SLOTS]] =
                &[$([slots::$name::<0> as _, slots::$name::<1> as _, slots::$name::<2> as _, slots::$name::<3> as _]),*];
            ALL[symbol][slot] as usize
        }

        mod slots {
            use super::*;

            $(pub unsafe extern "C-unwind" fn $name<const SLOT: usize>($($argument: $type),*) -> Status {
                const SYMBOL: Symbol = Symbol { index: Index::$name as usize, name: NAMES[Index::$name as usize] };
                // SAFETY: the job gives these arguments to a function of this type.
                forward(SLOT, SYMBOL, $entry, &|real| unsafe {
                    std::mem::transmute::<usize, unsafe extern "C-unwind" fn($($type),*) -> Status>(real)($($argument),*)
                })
            })*
        }

        $(#[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> Status {
            // SAFETY: as above.
            unsafe { slots::$name::<{ Library::LINKED_SLOT }>($($argument),*) }
        })*
    };
}

const fn c_string(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => unreachable!(),
    }
}

fn operation(
    op: cclscope_op,
    buffers: [usize; 2],
    count: usize,
    datatype: u32,
    peer: i32,
    comm: usize,
    stream: usize,
) -> Entry {
    Entry::Operation(Request { op, buffers, count: Count::Same(count), datatype, peer, comm, stream })
}

fn create(function: Function, comms: *const usize, count: i32, origin: Origin) -> Entry {
    Entry::Create(function, Creation { comms, count: count.max(0) as usize, origin, size: 0 })
}

fn join(comm: *const usize, size: i32, origin: Origin) -> Entry {
    Entry::Create(Function::Init, Creation { comms: comm, count: 1, origin, size: size.max(0) as u32 })
}

// Buffers, communicators, streams and configurations are addresses that we never read.
interpose! {
    fn ncclCommInitRank(comm: *const usize, size: i32, id: UniqueId, rank: i32)
        => join(comm, size, Origin::of_id(&id.0));
    fn ncclCommInitRankConfig(comm: *const usize, size: i32, id: UniqueId, rank: i32, config: usize)
        => join(comm, size, Origin::of_id(&id.0));
    fn ncclCommInitRankScalable(comm: *const usize, size: i32, rank: i32, count: i32, ids: *const UniqueId, config: usize)
        // SAFETY: the library reads as many.
        => join(comm, size, Origin::of_id(unsafe { ids.as_ref() }.filter(|_| count > 0).map_or(&[], |id| &id.0)));
    fn ncclCommInitAll(comms: *const usize, count: i32, devices: usize) => create(Function::Init, comms, count, Origin::Local);
    fn ncclCommSplit(parent: usize, color: i32, key: i32, comm: *const usize, config: usize)
        => create(Function::Split, comm, 1, Origin::Child { parent, color });
    fn ncclCommShrink(parent: usize, excluded: usize, count: i32, comm: *const usize, config: usize, flags: i32)
        => create(Function::Shrink, comm, 1, Origin::Child { parent, color: i32::MAX });
    fn ncclCommDestroy(comm: usize) => Entry::Close(Function::Destroy, comm);
    fn ncclCommAbort(comm: usize) => Entry::Close(Function::Abort, comm);
    fn ncclCommGetAsyncError(comm: usize, state: *const Status) => Entry::Poll(comm, state);

    fn ncclGroupStart() => Entry::GroupStart;
    fn ncclGroupEnd() => Entry::GroupEnd(GroupEnd::Launching);
    fn ncclGroupSimulateEnd(info: usize) => Entry::GroupEnd(GroupEnd::Simulated);

    fn ncclSend(from: usize, count: usize, datatype: u32, peer: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_SEND, [from, from], count, datatype, peer, comm, stream);
    fn ncclRecv(to: usize, count: usize, datatype: u32, peer: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_RECV, [to, to], count, datatype, peer, comm, stream);
    fn ncclBcast(buffer: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_BROADCAST, [buffer, buffer], count, datatype, root, comm, stream);
    fn ncclBroadcast(from: usize, to: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_BROADCAST, [from, to], count, datatype, root, comm, stream);
    fn ncclReduce(from: usize, to: usize, count: usize, datatype: u32, how: u32, root: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_REDUCE, [from, to], count, datatype, root, comm, stream);
    fn ncclAllReduce(from: usize, to: usize, count: usize, datatype: u32, how: u32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_ALL_REDUCE, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclReduceScatter(from: usize, to: usize, count: usize, datatype: u32, how: u32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_REDUCE_SCATTER, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclAllGather(from: usize, to: usize, count: usize, datatype: u32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_ALL_GATHER, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclAlltoAll(from: usize, to: usize, count: usize, datatype: u32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_ALL_TO_ALL, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclGather(from: usize, to: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_GATHER, [from, to], count, datatype, root, comm, stream);
    fn ncclScatter(from: usize, to: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_SCATTER, [from, to], count, datatype, root, comm, stream);

    // NCCL's from 2.31.
    fn ncclBroadcastConfig(from: usize, to: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_BROADCAST, [from, to], count, datatype, root, comm, stream);
    fn ncclReduceConfig(from: usize, to: usize, count: usize, datatype: u32, how: u32, root: i32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_REDUCE, [from, to], count, datatype, root, comm, stream);
    fn ncclAllReduceConfig(from: usize, to: usize, count: usize, datatype: u32, how: u32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_ALL_REDUCE, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclReduceScatterConfig(from: usize, to: usize, count: usize, datatype: u32, how: u32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_REDUCE_SCATTER, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclAllGatherConfig(from: usize, to: usize, count: usize, datatype: u32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_ALL_GATHER, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclAlltoAllConfig(from: usize, to: usize, count: usize, datatype: u32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_ALL_TO_ALL, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclGatherConfig(from: usize, to: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_GATHER, [from, to], count, datatype, root, comm, stream);
    fn ncclScatterConfig(from: usize, to: usize, count: usize, datatype: u32, root: i32, comm: usize, stream: usize, config: usize)
        => operation(CCLSCOPE_OP_SCATTER, [from, to], count, datatype, root, comm, stream);

    // RCCL's.
    fn ncclAllToAll(from: usize, to: usize, count: usize, datatype: u32, comm: usize, stream: usize)
        => operation(CCLSCOPE_OP_ALL_TO_ALL, [from, to], count, datatype, NO_PEER, comm, stream);
    fn ncclAllToAllv(from: usize, counts: *const usize, starts: usize, to: usize, to_counts: usize, to_starts: usize, datatype: u32, comm: usize, stream: usize)
        => uneven_all_to_all([from, to], counts, datatype, comm, stream);
    fn ncclAlltoAllv(from: usize, counts: *const usize, starts: usize, to: usize, to_counts: usize, to_starts: usize, datatype: u32, comm: usize, stream: usize)
        => uneven_all_to_all([from, to], counts, datatype, comm, stream);
    fn ncclAllReduceWithBias(from: usize, to: usize, count: usize, datatype: u32, how: u32, comm: usize, stream: usize, bias: usize)
        => operation(CCLSCOPE_OP_ALL_REDUCE, [from, to], count, datatype, NO_PEER, comm, stream);
}

fn uneven_all_to_all(buffers: [usize; 2], counts: *const usize, datatype: u32, comm: usize, stream: usize) -> Entry {
    Entry::Operation(Request {
        op: CCLSCOPE_OP_ALL_TO_ALL,
        buffers,
        count: Count::ToEach(counts),
        datatype,
        peer: NO_PEER,
        comm,
        stream,
    })
}
