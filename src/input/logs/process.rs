//! What one process's messages say: its communicators, their connections, and its calls.

use super::line::Prefix;
use super::message::{Call, Connection, FarEnd, Init, LoggedCall, Message, Tuning};
use super::nccl_warnings::NcclWarnings;
use super::setup;
use crate::model::setup::{self as model, Setup};
use crate::model::{intern, op};
use cclscope_capture::CommRank;
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, VecDeque};

/// NCCL prints its choices when a group of calls ends, so a choice is for one of the latest calls.
const MOST_UNTUNED_CALLS: usize = 1024;
/// So many of a batch's far ends are enough to tell its communicator.
const MOST_FAR_ENDS: usize = 32;

/// Counts the lines of all files, in the order in which they are read.
pub type LineNumber = u64;

#[derive(Default)]
pub struct LoggedProcess {
    pub host: String,
    pub pid: u32,
    pub library: Option<String>,
    /// All but the library and the GPU.
    pub setup: Setup,
    /// The file that it first appears in.
    pub file: usize,
    pub first_line: LineNumber,
    pub last_line: LineNumber,
    pub messages: u64,
    /// Two of its lines follow each other.
    pub has_adjacent_lines: bool,
    pub prints_init_starts: bool,
    pub memberships: Vec<Membership>,
    pub batches: Vec<ConnectionBatch>,
    pub warnings: NcclWarnings,
    pub one_sided_calls: u64,
    /// It has no calls in the log, and NCCL's choices for these could be of any of its communicators.
    pub homeless_choices: u64,
    has_calls: bool,
    /// The allocator reuses addresses, so this has each one's latest membership.
    by_pointer: FxHashMap<u64, usize>,
    /// The memberships that only calls show, by their addresses and sizes.
    without_init: FxHashMap<(u64, u32), usize>,
    /// The membership that its last message named.
    last_named: Option<usize>,
    threads: FxHashMap<u32, ThreadState>,
    /// For each device, the membership of the latest call.
    latest_called: FxHashMap<u32, usize>,
    /// The latest collectives that may yet get a choice, oldest first.
    untuned: VecDeque<CallPlace>,
}

/// A process's part in one communicator.
#[derive(Default)]
pub struct Membership {
    pub pointer: u64,
    pub size: u32,
    pub rank: Option<u32>,
    pub device: u32,
    /// None if the log has only its calls.
    pub init: Option<Init>,
    /// The membership that it was split from.
    pub parent: Option<usize>,
    pub destroyed_at: Option<LineNumber>,
    pub channels: Option<u32>,
    pub has_nvls: bool,
    /// The fastest link in its topology.
    pub nvlink_gbps: Option<f64>,
    /// Both `Init` lines name it, or a line that can't end as another process's.
    pub is_confirmed: bool,
    pub collectives: Vec<Call>,
    pub transfers: Vec<Call>,
}

impl Membership {
    pub fn is_being_made(&self) -> bool {
        self.init.is_some_and(|init| !init.is_complete) && self.call_count() == 0
    }

    pub fn call_count(&self) -> usize {
        self.collectives.len() + self.transfers.len()
    }
}

/// The connections that one thread made in a row, and so for one communicator. NCCL doesn't say for which.
pub struct ConnectionBatch {
    pub context: BatchContext,
    pub line: LineNumber,
    pub transports: Vec<&'static str>,
    pub connections: BTreeSet<model::Connection>,
    /// Each with a bit for each channel.
    pub far_ends: Vec<(FarEnd, u128)>,
}

/// What the log says about a batch's communicator.
#[derive(Clone, Copy, PartialEq)]
pub struct BatchContext {
    pub rank: u32,
    /// The membership, if it is certain.
    pub owner: Option<usize>,
    /// From NCCL 2.22 a call connects what it needs, so the device's latest call is the likeliest cause.
    pub latest_called: Option<usize>,
    /// How many memberships the process had by then.
    pub memberships: usize,
}

#[derive(Default)]
struct ThreadState {
    /// The membership between its `Init START` and its `Init COMPLETE`.
    making: Option<usize>,
    /// Before NCCL 2.18 there is no `Init START`, so these two wait for the `Init COMPLETE`.
    channels: Option<u32>,
    batches: Vec<usize>,
}

#[derive(Clone, Copy)]
struct CallPlace {
    membership: usize,
    index: usize,
}

impl LoggedProcess {
    pub fn new(host: String, pid: u32, file: usize, line: LineNumber) -> LoggedProcess {
        LoggedProcess { host, pid, file, first_line: line, last_line: line, ..LoggedProcess::default() }
    }

    /// Whether it has said nothing that a report would have.
    pub fn is_silent(&self) -> bool {
        self.memberships.is_empty() && self.warnings.is_empty()
    }

    /// Whether the message must be from a later process with the same host and pid, as when a container is restarted.
    pub fn is_replaced_by(&self, message: &Message) -> bool {
        match message {
            Message::Startup => !self.memberships.is_empty(),
            Message::Version(_) => !self.memberships.is_empty() && self.library.is_some(),
            _ => false,
        }
    }

    /// Comes before each message.
    pub fn enter_line(&mut self, line: LineNumber) {
        let is_adjacent = line == self.last_line + 1;
        if let Some(membership) = self.last_named.take() {
            self.memberships[membership].is_confirmed |= is_adjacent;
        }
        self.has_adjacent_lines |= is_adjacent;
        self.messages += 1;
        self.last_line = line;
    }

    /// Comes after all messages. `is_kept` has an entry for each membership.
    pub fn retain_memberships(&mut self, is_kept: &[bool]) {
        let mut kept_before = vec![0];
        for &is_kept in is_kept {
            kept_before.push(kept_before[kept_before.len() - 1] + usize::from(is_kept));
        }
        let moved = |index: Option<usize>| index.filter(|&index| is_kept[index]).map(|index| kept_before[index]);
        let mut verdicts = is_kept.iter();
        self.memberships.retain(|_| verdicts.next() == Some(&true));
        for membership in &mut self.memberships {
            membership.parent = moved(membership.parent);
        }
        for ConnectionBatch { context, .. } in &mut self.batches {
            context.owner = moved(context.owner);
            context.latest_called = moved(context.latest_called);
            context.memberships = kept_before[context.memberships];
        }
    }

    pub fn add(&mut self, prefix: &Prefix, message: Message) {
        match message {
            Message::Version(library) => self.library = Some(library),
            Message::Init(init) => self.add_init(prefix.thread, init),
            Message::Destroyed { pointer } => {
                self.without_init.retain(|&(own, _), _| own != pointer);
                if let Some(membership) = self.by_pointer.remove(&pointer) {
                    self.memberships[membership].destroyed_at = Some(self.last_line);
                }
            }
            Message::Channels(count) => self.add_channels(prefix.thread, count),
            Message::Connection(connection) => self.add_connection(prefix, &connection),
            Message::NvlsConnected { pointer } => {
                if let Some(&membership) = self.by_pointer.get(&pointer) {
                    self.memberships[membership].has_nvls = true;
                }
            }
            Message::Call(logged) => self.add_call(prefix, &logged),
            Message::OneSidedCall => self.one_sided_calls += 1,
            Message::Tuning(tuning) if self.has_calls => self.add_choice(&tuning),
            Message::Tuning(tuning) => self.add_choice_as_call(&tuning),
            Message::Startup | Message::Torn | Message::Other => {}
        }
    }

    /// For a message that says nothing of communicators or calls.
    pub fn add_setup(&mut self, thread: u32, text: &str) {
        setup::add(&mut self.setup, text);
        if let Some(gbps) = setup::nvlink_gbps(text)
            && let Some(membership) = self.threads.get(&thread).and_then(|thread| thread.making)
        {
            let fastest = &mut self.memberships[membership].nvlink_gbps;
            *fastest = Some(fastest.map_or(gbps, |fastest| fastest.max(gbps)));
        }
    }

    fn add_membership(&mut self, membership: Membership) -> usize {
        if let Some(earlier) = self.by_pointer.insert(membership.pointer, self.memberships.len()) {
            self.memberships[earlier].destroyed_at = Some(self.last_line);
        }
        self.memberships.push(membership);
        self.memberships.len() - 1
    }

    fn add_init(&mut self, thread: u32, init: Init) {
        let known = self.by_pointer.get(&init.pointer).copied();
        let started = known.filter(|&known| init.is_complete && self.memberships[known].is_being_made());
        let parent = init.split.and_then(|split| self.by_pointer.get(&split.parent_pointer).copied());
        let index = started.unwrap_or_else(|| {
            self.add_membership(Membership { pointer: init.pointer, parent, ..Membership::default() })
        });
        self.last_named = Some(index);
        self.prints_init_starts |= !init.is_complete;
        let membership = &mut self.memberships[index];
        // The two lines have the same fields, unless one is torn.
        let whole_start = membership.init.filter(|_| membership.is_confirmed);
        let init = whole_start.map_or(init, |start| Init { is_complete: true, ..start });
        membership.is_confirmed = started.is_some();
        membership.size = init.size;
        membership.rank = Some(init.rank);
        membership.device = init.device;
        membership.init = Some(init);

        let state = self.threads.remove(&thread).unwrap_or_default();
        if !init.is_complete {
            self.threads.insert(thread, ThreadState { making: Some(index), ..ThreadState::default() });
            return;
        }
        membership.channels = membership.channels.or(state.channels);
        if started.is_none() {
            for batch in state.batches {
                self.batches[batch].context.owner.get_or_insert(index);
            }
        }
    }

    fn add_channels(&mut self, thread: u32, count: u32) {
        let thread = self.threads.entry(thread).or_default();
        match thread.making {
            Some(membership) => self.memberships[membership].channels = Some(count),
            None => thread.channels = Some(count),
        }
    }

    fn add_connection(&mut self, prefix: &Prefix, connection: &Connection) {
        let thread = self.threads.entry(prefix.thread).or_default();
        let context = BatchContext {
            rank: connection.rank,
            owner: connection.pointer.and_then(|pointer| self.by_pointer.get(&pointer).copied()).or(thread.making),
            latest_called: prefix.device.and_then(|device| self.latest_called.get(&device).copied()),
            memberships: self.memberships.len(),
        };
        let open =
            thread.batches.last().copied().filter(|&batch| self.batches[batch].continues_with(context, connection));
        let batch = open.unwrap_or_else(|| {
            thread.batches.push(self.batches.len());
            self.batches.push(ConnectionBatch {
                context,
                line: self.last_line,
                transports: Vec::new(),
                connections: BTreeSet::new(),
                far_ends: Vec::new(),
            });
            self.batches.len() - 1
        });
        self.batches[batch].add(connection);
    }

    fn membership_of(&mut self, logged: &LoggedCall, device: u32) -> usize {
        let LoggedCall { pointer, comm_size: size, rank, .. } = *logged;
        let known = self.by_pointer.get(&pointer).copied().filter(|&known| self.memberships[known].size == size);
        known.unwrap_or_else(|| {
            *self.without_init.entry((pointer, size)).or_insert_with(|| {
                self.memberships.push(Membership { pointer, size, rank, device, ..Membership::default() });
                self.memberships.len() - 1
            })
        })
    }

    fn add_call(&mut self, prefix: &Prefix, logged: &LoggedCall) {
        let index = self.membership_of(logged, prefix.device.unwrap_or(0));
        self.last_named = Some(index);
        self.has_calls = true;
        let membership = &mut self.memberships[index];
        self.latest_called.insert(membership.device, index);
        if logged.call.op.is_p2p() {
            membership.transfers.push(logged.call);
            return;
        }
        if membership.rank.is_none_or(|rank| rank == 0) {
            if self.untuned.len() == MOST_UNTUNED_CALLS {
                self.untuned.pop_front();
            }
            self.untuned.push_back(CallPlace { membership: index, index: membership.collectives.len() });
        }
        membership.collectives.push(logged.call);
    }

    /// The latest call that fits gets the choice, since some calls never get one.
    fn add_choice(&mut self, tuning: &Tuning) {
        let found = self.untuned.iter().rposition(|place| {
            let membership = &self.memberships[place.membership];
            let call = membership.collectives[place.index];
            (tuning.op == call.op || tuning.op == op::UNKNOWN) && tuning.bytes(membership.size) == call.bytes
        });
        if let Some(place) = found.and_then(|found| self.untuned.remove(found)) {
            self.memberships[place.membership].collectives[place.index].choice = Some(tuning.choice);
        }
    }

    /// Without `COLL` among the subsystems, the choices are all that a log has of the calls.
    fn add_choice_as_call(&mut self, tuning: &Tuning) {
        let mut led = self.by_pointer.values().copied().filter(|&index| self.memberships[index].rank == Some(0));
        let (Some(index), None) = (led.next(), led.next()) else {
            self.homeless_choices += 1;
            return;
        };
        let membership = &mut self.memberships[index];
        let bytes = tuning.bytes(membership.size);
        membership.collectives.push(Call {
            op: tuning.op,
            bytes,
            datatype: None,
            root: 0,
            choice: Some(tuning.choice),
        });
    }
}

impl ConnectionBatch {
    fn continues_with(&self, context: BatchContext, connection: &Connection) -> bool {
        self.context == context && !self.has(connection.far_end, channel_bit(connection.channel))
    }

    /// False if that is unknown: a connection through shared memory doesn't name its connector.
    pub fn is_for_collectives(&self) -> bool {
        !self.transports.contains(&"SHM") && self.far_ends.iter().any(|(far_end, _)| far_end.connector == 0)
    }

    /// Whether it has connected that far end on any of those channels.
    pub fn has(&self, far_end: FarEnd, channels: u128) -> bool {
        self.far_ends.iter().any(|&(own, own_channels)| own == far_end && own_channels & channels != 0)
    }

    fn add(&mut self, connection: &Connection) {
        let known = self.transports.iter().copied().find(|&known| known == connection.transport);
        let transport = known.unwrap_or_else(|| intern(connection.transport));
        self.transports.extend(known.is_none().then_some(transport));
        let peer = connection.far_end.rank.map(CommRank);
        self.connections.insert(model::Connection { peer, transport, gpu_direct: connection.gpu_direct });
        let bit = channel_bit(connection.channel);
        if let Some((_, channels)) = self.far_ends.iter_mut().find(|(far_end, _)| *far_end == connection.far_end) {
            *channels |= bit;
        } else if self.far_ends.len() < MOST_FAR_ENDS {
            self.far_ends.push((connection.far_end, bit));
        }
    }
}

fn channel_bit(channel: u32) -> u128 {
    1u128.checked_shl(channel).unwrap_or(0)
}
