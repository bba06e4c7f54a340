//! The tables of the Parquet export. docs/large-jobs.md describes them to users. Times are on each rank's own clock.

use crate::analysis::table::{Cell, ColumnType, Field, RankList, table};
use crate::model::{
    Comm, Ending, Entry, Instance, Job, LocalTime, Nanos, Rank, RankInfo, State, StreamId, StreamWait, ThreadId,
    is_precise,
};

/// The values of `end_is_unsure`.
const END_IS_KNOWN: u32 = 0;
const END_IS_UNSURE: u32 = 1;
const END_IS_UPPER_BOUND: u32 = 2;

/// A number of nanoseconds: a time since 1970, or a duration. A negative one is neither, and so is null.
impl Field for Nanos {
    const TYPE: ColumnType = ColumnType::Integer;

    fn cell(&self) -> Cell<'_> {
        u64::try_from(*self).map_or(Cell::Null, Cell::Integer)
    }
}

table! {
    /// One rank's part in one operation.
    #[table(key = "operations", title = "Operations")]
    #[derive(serde::Deserialize)]
    pub struct OperationRow {
        /// The rank's host.
        pub host: Option<String>,
        /// Ranks with one clock need no aligning.
        pub clock: Option<String>,
        /// The rank.
        pub rank: Rank,
        /// The rank's GPU.
        pub device: Option<String>,
        /// The communicator.
        pub comm: String,
        /// The communicator's size.
        pub comm_size: Option<u32>,
        /// The dimension of parallelism that the communicator serves.
        pub role: Option<String>,
        /// The operation's number, which is the same on all of its ranks.
        pub seq: u64,
        /// The kind of operation.
        pub op: String,
        /// The sender of a send or a receive, as the input counts ranks.
        pub sender: Option<u32>,
        /// Its receiver.
        pub receiver: Option<u32>,
        /// The size, as nccl-tests counts it.
        pub bytes: Option<u64>,
        /// The data type.
        pub dtype: Option<String>,
        /// The algorithm.
        pub algorithm: Option<String>,
        /// The protocol.
        pub protocol: Option<String>,
        /// The start of the call on the host.
        pub call_start_ns: Option<Nanos>,
        /// The end of that call.
        pub call_end_ns: Option<Nanos>,
        /// The start on the GPU.
        pub start_ns: Option<Nanos>,
        /// The end on the GPU.
        pub end_ns: Option<Nanos>,
        /// `done`, `called` or `pending`.
        pub state: String,
        /// 1 if it shared its launch.
        pub shared: u32,
        /// 0 if its duration can be used, 2 if its end is only an upper bound or was polled too coarsely, and else 1.
        pub end_is_unsure: u32,
        /// How far the GPU's times may be from the clock, polling's error included.
        pub gpu_error_ns: Nanos,
        /// 1 if the rank aborted a communicator.
        pub aborted: u32,
        /// The user's spans that it was called in.
        pub within: Option<String>,
        /// The stream that it ran on.
        pub stream: Option<u32>,
        /// The thread that launched it.
        pub thread: Option<u32>,
        /// The other end of a send or a receive, as a rank of the job.
        pub peer: Option<Rank>,
        /// Its duration, from an input that has no start and no end.
        pub duration_ns: Option<Nanos>,
        /// By how much a polled start may be late.
        pub start_error_us: Option<u32>,
        /// By how much a polled end may be late.
        pub end_error_us: Option<u32>,
        /// As `end_is_unsure`, but whatever polling's error is.
        pub ending: u32,
        /// 1 if the input has no numbers, so that `seq` holds only among the ranks that were exported together.
        pub seq_is_inferred: u32,
        /// The kind of operation that `seq` counts, from an input that counts each kind apart.
        pub seq_counts: Option<String>,
        /// The size of the rank's own tokens for a dispatch, and of its experts' for a combine, if they were counted.
        pub work_bytes: Option<u64>,
        /// 1 for a dispatch or a combine whose received tokens only the GPU counted.
        pub hides_routing: Option<u32>,
    }
}

impl OperationRow {
    pub fn new(job: &Job<LocalTime>, instance: &Instance, entry: &Entry<LocalTime>) -> OperationRow {
        let rank = &job.ranks[&entry.rank].info;
        let comm = job.comm(instance.series.comm);
        let is_polled = entry.errors.any();
        let ending = ending_number(entry.ending);
        // A polled end is an upper bound, which matters unless it is a close one.
        let is_rough = is_polled && entry.nanos().is_some_and(|nanos| !is_precise(nanos, entry.errors.duration()));
        OperationRow {
            host: rank.host.clone(),
            clock: rank.clock.clone(),
            rank: entry.rank,
            device: rank.device.clone(),
            comm: comm.name.clone(),
            comm_size: comm.size,
            role: comm.role.clone(),
            seq: instance.seq,
            op: entry.op.name().to_owned(),
            sender: instance.series.pair.map(|pair| pair.sender),
            receiver: instance.series.pair.map(|pair| pair.receiver),
            bytes: entry.bytes,
            dtype: entry.datatype.map(str::to_owned),
            algorithm: entry.algorithm.map(str::to_owned),
            protocol: entry.protocol.map(str::to_owned),
            call_start_ns: entry.call.map(|call| call.start.0),
            call_end_ns: entry.call.map(|call| call.end.0),
            start_ns: entry.gpu.map(|gpu| gpu.start.0),
            end_ns: entry.gpu.map(|gpu| gpu.end.0),
            state: state_name(entry.state).to_owned(),
            shared: entry.shared.into(),
            end_is_unsure: if is_rough { END_IS_UPPER_BOUND } else { ending },
            gpu_error_ns: rank.gpu_error + entry.errors.duration(),
            aborted: rank.aborted.into(),
            within: entry.within.map(str::to_owned),
            stream: entry.stream.map(StreamId::number),
            thread: entry.thread.map(ThreadId::number),
            peer: entry.peer,
            duration_ns: entry.duration,
            work_bytes: entry.work_bytes,
            hides_routing: entry.hides_routing.then_some(1),
            start_error_us: is_polled.then_some(entry.errors.start_us),
            end_error_us: is_polled.then_some(entry.errors.end_us),
            ending,
            seq_is_inferred: entry.seq.is_none().into(),
            seq_counts: instance.series.op.map(|op| op.name().to_owned()),
        }
    }
}

fn ending_number(ending: Ending) -> u32 {
    match ending {
        Ending::Known => END_IS_KNOWN,
        Ending::Unsure => END_IS_UNSURE,
        Ending::UpperBound => END_IS_UPPER_BOUND,
    }
}

pub fn ending_of(number: u32) -> Ending {
    match number {
        END_IS_KNOWN => Ending::Known,
        END_IS_UPPER_BOUND => Ending::UpperBound,
        _ => Ending::Unsure,
    }
}

pub fn state_of(name: &str) -> Option<State> {
    [State::Done, State::Called, State::Pending].into_iter().find(|&state| state_name(state) == name)
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Done => "done",
        State::Called => "called",
        State::Pending => "pending",
    }
}

table! {
    /// A slice of the timeline.
    #[table(key = "spans", title = "Spans")]
    pub struct SliceRow {
        /// The rank's host.
        pub host: Option<String>,
        /// The rank.
        pub rank: Rank,
        /// Its lane's name.
        pub lane: String,
        /// Its kind.
        pub category: &'static str,
        /// Its name.
        pub name: String,
        /// Its start.
        pub start_ns: Nanos,
        /// Its end.
        pub end_ns: Nanos,
        /// The communicator of the operation that it belongs to.
        pub comm: Option<String>,
        /// The kind of that operation.
        pub op: Option<&'static str>,
        /// The number of that operation.
        pub seq: Option<u64>,
        /// The bytes that it moved.
        pub bytes: Option<u64>,
        /// The other end, or the root.
        pub peer: Option<Rank>,
        /// Its training step.
        pub step: Option<u64>,
        /// The user's tags, as JSON.
        pub tags: Option<String>,
        /// Why its end is not the true one.
        pub cut: Option<&'static str>,
        /// For a loss: how many events were lost.
        pub lost_events: Option<u64>,
    }
}

table! {
    /// A stream was made to wait for another.
    #[table(key = "stream_waits", title = "Waits between streams")]
    #[derive(serde::Deserialize)]
    pub struct StreamWaitRow {
        /// The rank's host.
        pub host: Option<String>,
        /// The rank.
        pub rank: Rank,
        /// The stream that waits.
        pub stream: u32,
        /// The stream that it waits for.
        pub awaited_stream: u32,
        /// When the host recorded the event on the awaited stream.
        pub recorded_ns: Nanos,
        /// When the host made the stream wait for that event.
        pub requested_ns: Nanos,
    }
}

impl StreamWaitRow {
    pub fn new(rank: Rank, info: &RankInfo, wait: &StreamWait<LocalTime>) -> StreamWaitRow {
        StreamWaitRow {
            host: info.host.clone(),
            rank,
            stream: wait.waiting.number(),
            awaited_stream: wait.awaited.number(),
            recorded_ns: wait.recorded.0,
            requested_ns: wait.requested.0,
        }
    }
}

table! {
    /// A rank, whether or not it has operations.
    #[table(key = "ranks", title = "Ranks")]
    #[derive(serde::Deserialize)]
    pub struct RankInfoRow {
        /// The rank.
        pub rank: Rank,
        /// Its host.
        pub host: Option<String>,
        /// Its GPU.
        pub device: Option<String>,
        /// Ranks with one clock need no aligning.
        pub clock: Option<String>,
        /// How far its GPU's times may be from that clock.
        pub gpu_error_ns: Nanos,
        /// 1 if it aborted a communicator.
        pub aborted: u32,
        /// 1 if its kernels ran on CPU threads.
        pub emulated: u32,
        /// The start of its first span, if the input says.
        pub first_span_ns: Option<Nanos>,
        /// The start of the input that it was exported from, if the input says.
        pub input_start_ns: Option<Nanos>,
        /// When its process was last known to be alive, if it was recording all the time.
        pub last_alive_ns: Option<Nanos>,
        /// 1 if its process has exited.
        pub exited: Option<u32>,
        /// Its tags, as JSON.
        pub tags: Option<String>,
    }
}

impl RankInfoRow {
    pub fn new(job: &Job<LocalTime>, rank: Rank, info: &RankInfo) -> RankInfoRow {
        RankInfoRow {
            rank,
            host: info.host.clone(),
            device: info.device.clone(),
            clock: info.clock.clone(),
            gpu_error_ns: info.gpu_error,
            aborted: info.aborted.into(),
            emulated: info.is_emulated.into(),
            first_span_ns: info.first_span.map(|time| time.0),
            input_start_ns: job.input_start.map(|time| time.0),
            last_alive_ns: info.last_alive.map(|time| time.0),
            exited: Some(info.exited.into()),
            tags: (!info.tags.is_empty()).then(|| serde_json::Value::from(info.tags.clone()).to_string()),
        }
    }
}

table! {
    /// A communicator, as one export knows it.
    #[table(key = "communicators", title = "Communicators")]
    #[derive(serde::Deserialize)]
    pub struct CommInfoRow {
        /// The communicator.
        pub comm: String,
        /// Its size.
        pub comm_size: Option<u32>,
        /// The dimension of parallelism that it serves.
        pub role: Option<String>,
        /// The members that this export knows.
        pub members: RankList,
        /// 1 if the input doesn't tell its communicators apart, so that this may be several.
        pub mixed: u32,
        /// 1 if the input follows the job from its start.
        pub from_start: u32,
        /// 1 if it is a whole axis of a mesh, and so stands for several groups of devices.
        pub mesh_axis: Option<u32>,
        /// 1 if the input has only a moment for each call, which doesn't show who waited for whom.
        pub instant_calls: Option<u32>,
    }
}

impl CommInfoRow {
    pub fn new(comm: &Comm) -> CommInfoRow {
        CommInfoRow {
            comm: comm.name.clone(),
            comm_size: comm.size,
            role: comm.role.clone(),
            members: RankList::of(&comm.members),
            mixed: comm.is_mixed.into(),
            from_start: comm.shows.lifetimes.into(),
            mesh_axis: Some(comm.shows.mesh_axes.into()),
            instant_calls: Some(comm.shows.instant_calls.into()),
        }
    }
}
