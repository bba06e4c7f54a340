//! The tables on waiting inside kernels.

use crate::analysis::table::table;
use crate::model::Rank;

table! {
    /// A row is a rank and one peer, over the operations that were recorded in detail. Times are sums over channels and
    /// groups, which wait side by side. For each rank, `wait_us` and `charged_us` have the same sum.
    #[table(key = "waits", title = "Who waits for whom")]
    pub struct WaitRow {
        /// The rank that waited.
        pub rank: Rank,
        /// The peer. Null where it is unknown.
        pub peer: Option<Rank>,
        /// How often the rank waited directly for this peer.
        pub waits: usize,
        /// The sum of those waits.
        pub wait_us: f64,
        /// The part of it in which the rank waited for room to send, and not for data.
        pub for_room_us: f64,
        /// The part of it that the peer only passed along, from an origin at another rank.
        pub passed_on_us: f64,
        /// The rank's waiting that has its origin at this peer, whichever ranks passed it along. A link counts as its sender's.
        pub charged_us: f64,
        /// The cause of most of that, as in `wait_origins`.
        pub cause: Option<&'static str>,
    }
}

table! {
    /// A row is a place at which waits began, with the longest wait that it caused.
    #[table(key = "wait_origins", title = "Where the waits begin")]
    pub struct OriginRow {
        /// If it is slow: `slow link`, `slow channel`, `slow sender`, `slow receiver`, `slow adapter`, `slow proxy`,
        /// `slow rank` or `late rank`. Otherwise `arrival`, `kernel`, `proxy`, `link`, `usual latency` or `unknown`.
        pub cause: &'static str,
        /// Whether it stands out from its like, time after time.
        pub slow: bool,
        /// The rank, or a link's sender.
        pub rank: Option<Rank>,
        /// A link's receiver.
        pub peer: Option<Rank>,
        /// The channel, if it is only one.
        pub channel: Option<u32>,
        /// The waiting of all ranks that began here.
        pub charged_us: f64,
        /// Its share of all waiting.
        pub percent: Option<f64>,
        /// The most that a single wait owes to it.
        pub longest_us: Option<f64>,
        /// The rank of that wait.
        pub waiter: Option<Rank>,
        /// The step of that wait.
        pub step: Option<u64>,
        /// Its communicator.
        pub comm: Option<String>,
        /// The number of its operation.
        pub seq: Option<u64>,
    }
}

table! {
    /// A row is one of the 100 longest collectives that were recorded in detail. Its critical path is split into seven
    /// parts, which add up to its time.
    #[table(key = "collective_paths", title = "The critical path through a collective")]
    pub struct CollectivePathRow {
        /// The communicator.
        pub comm: String,
        /// Its number on that communicator.
        pub seq: u64,
        /// The operation, such as `all_reduce`.
        pub op: &'static str,
        /// Its size, as nccl-tests counts it.
        pub bytes: Option<u64>,
        /// The library's algorithm.
        pub algorithm: Option<&'static str>,
        /// The library's protocol.
        pub protocol: Option<&'static str>,
        /// The step that it was called in.
        pub step: Option<u64>,
        /// The first rank's start, from the start of the input.
        pub start_us: f64,
        /// From the first rank's start to the last rank's end.
        pub time_us: f64,
        /// Until the rank at which the path begins arrived.
        pub late_us: f64,
        /// Waiting for a peer: from when data or room was there until the kernel went on.
        pub wait_us: f64,
        /// Transfers on the network.
        pub network_us: f64,
        /// From when a transfer could be posted until the proxy posted it.
        pub proxy_us: f64,
        /// Copying and reducing.
        pub copy_us: f64,
        /// In the kernel, before, between and after its primitives.
        pub other_us: f64,
        /// Where records are lost or were not taken.
        pub unknown_us: f64,
        /// How far each hop between two ranks may be off.
        pub clock_error_us: f64,
    }
}

table! {
    /// A row is a part of one collective's critical path. Each begins where the one before it ends.
    #[table(key = "path_parts", title = "The parts of the path")]
    pub struct PathPartRow {
        /// `late`, `wait`, `network`, `proxy`, `copy`, `other` or `unknown`.
        pub kind: &'static str,
        /// The rank. For the network it is the sender.
        pub rank: Rank,
        /// The rank that it waited for or exchanged data with, if that is one.
        pub peer: Option<Rank>,
        /// The channel.
        pub channel: Option<u32>,
        /// The primitive that waited or copied.
        pub primitive: Option<&'static str>,
        /// From the first rank's start of the collective.
        pub start_us: f64,
        /// Its duration.
        pub time_us: f64,
    }
}

table! {
    /// A row is a span of one collective.
    #[table(key = "kernel_spans", title = "The spans of the collective")]
    pub struct KernelSpanRow {
        /// The rank.
        pub rank: Rank,
        /// The channel.
        pub channel: Option<u32>,
        /// `collective`, `channel`, a group such as `group 0`, `block`, or a connection such as `to 3` or `from 1`.
        pub lane: String,
        /// `collective`, `channel`, `wait`, `copy` or `network`.
        pub kind: &'static str,
        /// The operation, the primitive or the transfer.
        pub name: &'static str,
        /// The rank that it waited for, or the connection's other end.
        pub peer: Option<Rank>,
        /// Its size.
        pub bytes: Option<u64>,
        /// From the first rank's start of the collective.
        pub start_us: f64,
        /// Its duration.
        pub time_us: f64,
    }
}
