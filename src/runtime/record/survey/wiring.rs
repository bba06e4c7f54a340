//! Reads a communicator's channels and connections out of NCCL's own memory, since no function or plugin gives them.
//!
//! The kernel does the reading, so a wrong address is an error and never a fault. A look that finds anything which a
//! communicator can't hold, as in a fork of NCCL with another layout, records nothing.

use super::layouts::{Layout, Peers};
use crate::base::{Base, os};
use cclscope_capture::setup::{Connections, Wiring};
use cclscope_capture::{Comm, CommRank, Meta};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const WORD: usize = 8;
/// A peer has two for sending and then two for receiving: one of each for collectives, and one for sends and receives.
const CONNECTORS: usize = 4;
const SENDING_CONNECTORS: usize = 2;
/// A transport's name is so far before its functions for sending.
const NAME_BEFORE_SENDING: usize = 16;
const FLAG_DIRECT_NIC: u32 = 4;
const LONGEST_NETWORK_NAME: usize = 40;
const PEERS_AT_ONCE: usize = 128;
/// The job doesn't wait for a look at a larger communicator, which takes over 10 ms.
const MOST_RANKS_FOR_LAST_LOOK: u32 = 256;

pub struct Memory(File);

fn word_in(bytes: &[u8], offset: usize) -> usize {
    usize::from_ne_bytes(bytes[offset..][..WORD].try_into().expect("it is a word"))
}

fn number_in(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(bytes[offset..][..4].try_into().expect("it is four bytes"))
}

impl Memory {
    pub fn open() -> Option<Memory> {
        File::open("/proc/self/mem").ok().map(Memory)
    }

    fn bytes(&self, address: usize, count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.0.read_exact_at(&mut bytes, address as u64).ok()?;
        Some(bytes)
    }

    fn word(&self, address: usize) -> Option<usize> {
        Some(word_in(&self.bytes(address, WORD)?, 0))
    }

    /// A C string of fewer than so many bytes, all of them printable.
    fn name(&self, address: usize, most: usize) -> Option<String> {
        let mut bytes = vec![0; most];
        let count = self.0.read_at(&mut bytes, address as u64).ok()?;
        let name = &bytes[..bytes[..count].iter().position(|&byte| byte == 0)?];
        (!name.is_empty() && name.iter().all(|byte| (b' '..=b'~').contains(byte))).then(|| os::text_of(name))
    }
}

/// A communicator, as the job's threads and ours share it.
pub struct Subject {
    handle: u32,
    rank: CommRank,
    size: u32,
    address: usize,
    layout: &'static Layout,
    wants_last_look: AtomicBool,
    is_closed: AtomicBool,
}

impl Subject {
    pub fn new(comm: &Comm, address: usize, layout: &'static Layout) -> Subject {
        let Comm { handle, rank, size, .. } = *comm;
        Subject { handle, rank, size, address, layout, wants_last_look: false.into(), is_closed: false.into() }
    }

    /// Returns whether it gets one.
    pub fn ask_for_last_look(&self) -> bool {
        self.wants_last_look.store(self.size <= MOST_RANKS_FOR_LAST_LOOK, Ordering::SeqCst);
        self.wants_last_look()
    }

    pub fn wants_last_look(&self) -> bool {
        self.wants_last_look.load(Ordering::SeqCst)
    }

    /// The library may free it from now on.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Transport {
    P2p,
    SharedMemory,
    /// NCCL notes GPUDirect only for sending in every release.
    Network {
        gpu_direct: Option<bool>,
    },
    CollNet,
    Nvls,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Connection {
    transport: Transport,
    /// None for a switch.
    peer: Option<CommRank>,
}

/// One pass over a communicator. Its functions give None for what makes no sense.
struct Look<'a> {
    memory: &'a Memory,
    subject: &'a Subject,
    layout: &'a Layout,
    /// The transports' names, by their addresses.
    names: FxHashMap<usize, String>,
    channels: u32,
    connections: BTreeSet<Connection>,
}

impl Look<'_> {
    fn read_channels(&mut self) -> Option<()> {
        let layout = self.layout;
        let first = self.subject.address.checked_add(layout.channels)?;
        let all = self.memory.bytes(first, layout.most_channels * layout.channel_bytes)?;
        for (index, channel) in all.chunks(layout.channel_bytes).enumerate() {
            let peers = word_in(channel, 0);
            let ring = word_in(channel, layout.ring_ranks);
            if self.subject.is_closed() {
                return None;
            }
            if peers == 0 || ring == 0 {
                continue;
            }
            // The channels for collectives come first, and only they have a ring.
            if self.channels as usize == index && self.is_ring(ring)? {
                self.channels += 1;
            }
            if self.channels == 0 {
                return None;
            }
            self.read_peers(peers)?;
            if let Some(switch) = layout.nvls_peers.map(|offset| word_in(channel, offset)).filter(|&switch| switch != 0)
            {
                self.read_peer(&self.memory.bytes(switch, layout.peer_bytes)?, None)?;
            }
        }
        (self.channels > 0).then_some(())
    }

    /// A ring has each rank once, from the communicator's own. Without a ring, all are 0.
    fn is_ring(&self, address: usize) -> Option<bool> {
        let size = self.subject.size;
        let bytes = self.memory.bytes(address, 4 * size as usize)?;
        let mut ranks = Vec::from_iter(bytes.chunks(4).map(|rank| number_in(rank, 0)));
        let begins_here = ranks.first() == Some(&self.subject.rank.0);
        ranks.sort_unstable();
        if begins_here && ranks.iter().copied().eq(0..size) {
            return Some(true);
        }
        (ranks.last() == Some(&0)).then_some(false)
    }

    /// After the ranks comes the switch of CollNet.
    fn read_peers(&mut self, table: usize) -> Option<()> {
        let size = self.subject.size;
        let peer_bytes = self.layout.peer_bytes;
        let count = size as usize + 1;
        let addresses: Vec<usize> = match self.layout.peers {
            Peers::InPlace => (0..count).map(|index| table.wrapping_add(index * peer_bytes)).collect(),
            Peers::ByPointer => {
                self.memory.bytes(table, count * WORD)?.chunks(WORD).map(|word| word_in(word, 0)).collect()
            }
        };
        let mut ranks = (0..).map(|rank| (rank < size).then_some(CommRank(rank)));
        let runs = addresses.chunk_by(|a, b| a.wrapping_add(peer_bytes) == *b);
        for run in runs.flat_map(|run| run.chunks(PEERS_AT_ONCE)) {
            if run[0] == 0 {
                ranks.next();
                continue;
            }
            for peer in self.memory.bytes(run[0], run.len() * peer_bytes)?.chunks(peer_bytes) {
                self.read_peer(peer, ranks.next()?)?;
            }
        }
        Some(())
    }

    fn read_peer(&mut self, bytes: &[u8], peer: Option<CommRank>) -> Option<()> {
        let layout = self.layout;
        for (index, connector) in bytes.chunks(layout.connector_bytes).take(CONNECTORS).enumerate() {
            let functions = word_in(connector, layout.transport);
            let connected = number_in(connector, 0);
            if connected > 1 {
                return None;
            }
            // NCCL never marks a switch as connected.
            if functions == 0 || (connected == 0 && peer.is_some()) {
                continue;
            }
            let is_sending = index < SENDING_CONNECTORS;
            let name =
                functions.checked_sub(if is_sending { NAME_BEFORE_SENDING } else { layout.name_before_receiving })?;
            if !self.names.contains_key(&name) {
                self.names.insert(name, self.memory.name(name, WORD)?);
            }
            let gpu_direct = is_sending.then(|| number_in(connector, layout.flags) & FLAG_DIRECT_NIC != 0);
            let transport = match (self.names[&name].as_str(), peer) {
                ("P2P", Some(_)) => Transport::P2p,
                ("SHM", Some(_)) => Transport::SharedMemory,
                ("NET", Some(_)) => Transport::Network { gpu_direct },
                // A CollNet that could not be set up keeps its functions, and loses the resources that follow them.
                ("COL", None) if word_in(connector, layout.transport + WORD) == 0 => continue,
                ("COL", None) => Transport::CollNet,
                ("NVLS", None) => Transport::Nvls,
                _ => return None,
            };
            self.connections.insert(Connection { transport, peer });
        }
        Some(())
    }

    /// As NCCL's log has it.
    fn name_of(&self, transport: Transport) -> String {
        let of_network = |kind: &str| self.network().map_or(kind.to_owned(), |network| format!("{kind}/{network}"));
        match transport {
            Transport::P2p => "P2P".to_owned(),
            Transport::SharedMemory => "SHM".to_owned(),
            Transport::Network { .. } => of_network("NET"),
            Transport::CollNet => "COLLNET".to_owned(),
            Transport::Nvls => "NVLS".to_owned(),
        }
    }

    fn network(&self) -> Option<String> {
        let plugin = self.memory.word(self.subject.address.checked_add(self.layout.network)?)?;
        self.memory.name(self.memory.word(plugin)?, LONGEST_NETWORK_NAME)
    }
}

/// A communicator, with what the capture has of it.
pub struct Follower {
    pub subject: Arc<Subject>,
    /// None before the first good look.
    recorded: Option<BTreeSet<Connection>>,
}

impl Follower {
    pub fn new(subject: Arc<Subject>) -> Follower {
        Follower { subject, recorded: None }
    }

    /// Records what is new.
    pub fn look(&mut self, base: &Base, memory: &Memory) {
        if let Some(wiring) = self.news(memory) {
            base.describe(Meta::Wiring(wiring));
        }
    }

    fn news(&mut self, memory: &Memory) -> Option<Wiring> {
        let subject = &*self.subject;
        let layout = subject.layout;
        let mut look =
            Look { memory, subject, layout, names: FxHashMap::default(), channels: 0, connections: BTreeSet::new() };
        look.read_channels()?;
        let is_new = |connection: &&Connection| self.recorded.as_ref().is_none_or(|known| !known.contains(connection));
        let mut by_transport: BTreeMap<Transport, Vec<CommRank>> = BTreeMap::new();
        for connection in look.connections.iter().filter(is_new) {
            by_transport.entry(connection.transport).or_default().extend(connection.peer);
        }
        let connections = Vec::from_iter(by_transport.into_iter().map(|(transport, peers)| Connections {
            transport: look.name_of(transport),
            gpu_direct: if let Transport::Network { gpu_direct } = transport { gpu_direct } else { None },
            peers,
        }));
        // All of it was read before the library could free any.
        if subject.is_closed() || (connections.is_empty() && self.recorded.is_some()) {
            return None;
        }
        self.recorded.get_or_insert_default().append(&mut look.connections);
        Some(Wiring { comm: subject.handle, channels: look.channels, connections })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASE: i32 = 23007;

    fn put(bytes: &mut [u8], offset: usize, value: usize) {
        bytes[offset..][..WORD].copy_from_slice(&value.to_ne_bytes());
    }

    fn leak(bytes: Vec<u8>) -> usize {
        bytes.leak().as_ptr() as usize
    }

    /// A peer whose first connector sends over this transport.
    fn peer(layout: &Layout, transport: &str, flags: u32) -> usize {
        let mut peer = vec![0; layout.peer_bytes];
        put(&mut peer, 0, 1);
        put(&mut peer, layout.transport, leak(format!("{transport:\0<32}").into_bytes()) + NAME_BEFORE_SENDING);
        put(&mut peer, layout.flags, flags as usize);
        leak(peer)
    }

    /// Rank 0 of 2, with one channel and a switch.
    fn comm(ring: [u32; 2], transport: &str) -> Follower {
        let layout = Layout::of_release(RELEASE).unwrap();
        let peers = [leak(vec![0; layout.peer_bytes]), peer(layout, transport, FLAG_DIRECT_NIC), 0];
        let mut comm = vec![0; layout.network + WORD];
        put(&mut comm, layout.channels, leak(peers.map(usize::to_ne_bytes).concat()));
        put(&mut comm, layout.channels + layout.ring_ranks, leak(ring.map(u32::to_ne_bytes).concat()));
        put(&mut comm, layout.channels + layout.nvls_peers.unwrap(), peer(layout, "NVLS", 0));
        put(&mut comm, layout.network, leak(leak(b"IB\0".to_vec()).to_ne_bytes().to_vec()));
        Follower::new(Arc::new(Subject::new(&Comm { size: 2, ..Comm::default() }, leak(comm), layout)))
    }

    #[test]
    fn gpu_direct_and_a_switch_are_recorded_once() {
        let memory = Memory::open().unwrap();
        let mut follower = comm([0, 1], "NET");
        let connections = vec![
            Connections { transport: "NET/IB".to_owned(), gpu_direct: Some(true), peers: vec![CommRank(1)] },
            Connections { transport: "NVLS".to_owned(), gpu_direct: None, peers: Vec::new() },
        ];
        assert_eq!(follower.news(&memory), Some(Wiring { comm: 0, channels: 1, connections }));
        assert_eq!(follower.news(&memory), None);
    }

    #[test]
    fn what_is_no_communicator_gives_nothing() {
        let memory = Memory::open().unwrap();
        let layout = Layout::of_release(RELEASE).unwrap();
        let closed = comm([0, 1], "NET");
        closed.subject.close();
        let mut followers = vec![comm([1, 0], "NET"), comm([0, 2], "NET"), comm([0, 1], "NEW"), closed];
        let filled = [0, 1, 0x55, 0xff].map(|byte| leak(vec![byte; layout.network + WORD]));
        for address in filled.into_iter().chain([0, usize::MAX]) {
            followers.push(Follower::new(Arc::new(Subject::new(
                &Comm { size: 2, ..Comm::default() },
                address,
                layout,
            ))));
        }
        for mut follower in followers {
            assert_eq!(follower.news(&memory), None);
        }
    }
}
