//! The messages that `NCCL_DEBUG=INFO` prints, from NCCL 2.8 to 2.32 and from RCCL.
//!
//! Any message may be torn, or continue as another process's. So a message counts only with all its fields in order.

use crate::input::capture::{ALGORITHMS, PROTOCOLS, is_spelt};
use crate::input::words;
use crate::model::{Op, datatype, op};

/// A network plugin's name is part of its transport's, and is much shorter than this.
const LONGEST_TRANSPORT: usize = 48;
const LONGEST_VERSION: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    /// A process prints it before it makes its first communicator, and never again.
    Startup,
    /// Such as `NCCL 2.27.7`.
    Version(String),
    Init(Init),
    Destroyed {
        pointer: u64,
    },
    /// How many channels the communicator that is being made has for collectives.
    Channels(u32),
    Connection(Connection<'a>),
    NvlsConnected {
        pointer: u64,
    },
    Call(LoggedCall),
    /// A call that is neither a collective, a send nor a receive, such as `PutSignal`.
    OneSidedCall,
    Tuning(Tuning),
    /// It begins as one of the above, and isn't whole.
    Torn,
    Other,
}

impl Message<'_> {
    /// Whether it marks the start of a process or of a communicator.
    pub fn is_start(&self) -> bool {
        matches!(self, Message::Startup | Message::Version(_) | Message::Init(Init { is_complete: false, .. }))
    }
}

/// `Init START` or `Init COMPLETE`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Init {
    pub pointer: u64,
    pub rank: u32,
    pub size: u32,
    pub device: u32,
    /// The GPU's number on its host, whatever `CUDA_VISIBLE_DEVICES` says.
    pub nvml_device: Option<u32>,
    pub bus_id: u64,
    pub id: Option<u64>,
    pub split: Option<Split>,
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    pub parent_pointer: u64,
    /// Which split of the parent it is. NCCL says so from 2.24.
    pub number: Option<u32>,
    pub color: i64,
}

#[derive(Debug, PartialEq)]
pub struct Connection<'a> {
    /// The logging rank, in the communicator.
    pub rank: u32,
    pub channel: u32,
    pub far_end: FarEnd,
    /// Such as `P2P` or `NET/IB`.
    pub transport: &'a str,
    /// None unless it is a network.
    pub gpu_direct: Option<bool>,
    /// Only RCCL names the communicator.
    pub pointer: Option<u64>,
}

/// A communicator connects each channel of a rank to each far end at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FarEnd {
    /// None for a switch that reduces.
    pub rank: Option<u32>,
    /// The peer's GPU is printed as its number, or by older releases as its bus id. These are the two readings.
    pub gpu_number: Option<u32>,
    pub bus_id: Option<u64>,
    pub is_sender: bool,
    /// 0 for collectives, and 1 for sends and receives.
    pub connector: u32,
}

#[derive(Debug, PartialEq)]
pub struct LoggedCall {
    pub pointer: u64,
    pub comm_size: u32,
    /// Only RCCL gives it.
    pub rank: Option<u32>,
    pub call: Call,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub op: Op,
    /// As nccl-tests counts them.
    pub bytes: Option<u64>,
    /// An `ncclDataType_t`.
    pub datatype: Option<u8>,
    /// Or the peer of a send or a receive.
    pub root: u32,
    pub choice: Option<Choice>,
}

/// How NCCL chose to run a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    algorithm: Algorithm,
    /// NCCL's number for it.
    protocol: Option<u8>,
    pub channels: Option<u16>,
}

/// It is smaller than a name, and a log may have millions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Algorithm {
    Numbered(u8),
    Symmetric,
    CopyEngine,
}

impl Choice {
    pub fn algorithm(self) -> &'static str {
        match self.algorithm {
            Algorithm::Numbered(number) => ALGORITHMS[usize::from(number)],
            Algorithm::Symmetric => "Symmetric",
            Algorithm::CopyEngine => "CopyEngine",
        }
    }

    pub fn protocol(self) -> Option<&'static str> {
        self.protocol.map(|number| PROTOCOLS[usize::from(number)])
    }
}

/// Rank 0 prints it for each collective.
#[derive(Debug, PartialEq)]
pub struct Tuning {
    /// Unknown before NCCL 2.23.
    pub op: Op,
    bytes: u64,
    /// From NCCL 2.24 the size is one rank's share.
    is_share: bool,
    pub choice: Choice,
}

impl Tuning {
    /// As nccl-tests counts them.
    pub fn bytes(&self, comm_size: u32) -> Option<u64> {
        if self.is_share { whole_size(self.op, self.bytes, comm_size) } else { Some(self.bytes) }
    }
}

fn whole_size(op: Op, share: u64, comm_size: u32) -> Option<u64> {
    share.checked_mul(if op.counts_per_rank() { comm_size.into() } else { 1 })
}

pub fn parse(text: &str) -> Message<'_> {
    let Some(space) = text.bytes().position(|byte| byte == b' ') else { return Message::Other };
    let rest = &text[space + 1..];
    let parsed = match &text[..space] {
        name if rest.starts_with("opCount ") => call(name, rest),
        "Channel" | "CollNet" | "Coll" if rest.contains(" via") => connection(rest).map(Message::Connection),
        "cudaDriverVersion" => Some(Message::Startup),
        "Bootstrap" | "Bootstrap:" if rest.trim_start_matches(": ").starts_with("Using ") => Some(Message::Startup),
        "NCCL" | "RCCL" => Some(version(text).map_or(Message::Other, Message::Version)),
        "NVLS" if rest.starts_with("comm ") => pointer(text, "comm").map(|pointer| Message::NvlsConnected { pointer }),
        "comm" | "[Rank" => lifecycle(text),
        name if name.starts_with("ncclComm") => lifecycle(text),
        count if rest.starts_with("coll channels") => count.parse().ok().map(Message::Channels),
        _ if is_tuning(rest) => tuning(text).map(Message::Tuning),
        _ => Some(Message::Other),
    };
    parsed.unwrap_or(Message::Torn)
}

/// The library of a message such as `NCCL version 2.27.7+cuda13.0` or `RCCL version : 2.20.5-HEAD:1a2b3c`.
pub fn version(text: &str) -> Option<String> {
    let (library, rest) = text.split_once(" version ")?;
    let rest = rest.trim_start_matches([':', ' ']);
    let number = &rest[..rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len())];
    let is_whole = number.split('.').filter(|part| !part.is_empty()).count() == 3 && number.len() <= LONGEST_VERSION;
    (is_whole && matches!(library, "NCCL" | "RCCL")).then(|| format!("{library} {number}"))
}

/// Reads a message from left to right.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn skip(&mut self, expected: &str) -> Option<()> {
        self.0 = self.0.strip_prefix(expected)?;
        Some(())
    }

    /// The text from after `label` up to the next `end`, which stays.
    #[inline(always)]
    fn after(&mut self, label: &str, end: u8) -> Option<&'a str> {
        self.skip(label)?;
        let (value, rest) = self.0.split_at(memchr::memchr(end, self.0.as_bytes())?);
        self.0 = rest;
        Some(value)
    }

    /// The digits after `label`. Calls are most of a log, so this passes over them only once.
    #[inline(always)]
    fn number(&mut self, label: &str, radix: u8) -> Option<u64> {
        self.skip(label)?;
        let mut number = 0u64;
        let mut length = 0;
        for digit in self.0.bytes().map(|byte| DIGITS[usize::from(byte)]).take_while(|&digit| digit < radix) {
            number = number.checked_mul(radix.into())?.checked_add(digit.into())?;
            length += 1;
        }
        self.0 = self.0.get(length..)?;
        (length > 0).then_some(number)
    }
}

/// Each byte's value as a digit, or `u8::MAX`.
const DIGITS: [u8; 256] = {
    let mut digits = [u8::MAX; 256];
    let mut value = 0;
    while value < 16 {
        digits[b"0123456789abcdef"[value] as usize] = value as u8;
        value += 1;
    }
    digits
};

/// The word after the word `name`.
fn value<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split(' ').skip_while(|word| *word != name).nth(1)
}

fn number<T: std::str::FromStr>(text: &str, name: &str) -> Option<T> {
    value(text, name)?.parse().ok()
}

fn hexadecimal(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

fn pointer(text: &str, name: &str) -> Option<u64> {
    hexadecimal(value(text, name)?)
}

fn op_named(name: &str) -> Op {
    // These are most of a log, and the general search is slow.
    match name.strip_suffix(':').unwrap_or(name) {
        "AllReduce" => op::ALL_REDUCE,
        "AllGather" => op::ALL_GATHER,
        "ReduceScatter" => op::REDUCE_SCATTER,
        "Broadcast" => op::BROADCAST,
        "Send" => op::SEND,
        "Recv" => op::RECV,
        other => words::op(other),
    }
}

fn call<'a>(name: &str, fields: &str) -> Option<Message<'a>> {
    let mut cursor = Cursor(fields);
    // The count of operations stays 0 on one node, so it numbers nothing.
    cursor.after("opCount ", b' ')?;
    cursor.after(" sendbuff ", b' ')?;
    cursor.after(" recvbuff ", b' ')?;
    // RCCL has a third buffer, for all-reduce with a bias.
    cursor.after(" acc ", b' ');
    let count = cursor.number(" count ", 10)?;
    let datatype = u8::try_from(cursor.number(" datatype ", 10)?).ok()?;
    cursor.after(" op ", b' ')?;
    let root: i32 = cursor.after(" root ", b' ')?.parse().ok()?;
    let pointer = cursor.number(" comm 0x", 16)?;
    let comm_size = u32::try_from(cursor.number(" [nranks=", 10)?).ok().filter(|&size| size > 0)?;
    cursor.skip("]")?;
    let rank = rccl_rank(cursor).filter(|&rank| rank < comm_size);

    let op = op_named(name);
    if op == op::UNKNOWN {
        return name.contains("Signal").then_some(Message::OneSidedCall);
    }
    let share = datatype::of_nccl(datatype).and_then(|datatype| count.checked_mul(datatype.bytes));
    let bytes = share.and_then(|share| whole_size(op, share, comm_size));
    let call = Call { op, bytes, datatype: Some(datatype), root: root.max(0) as u32, choice: None };
    Some(Message::Call(LoggedCall { pointer, comm_size, rank, call }))
}

/// RCCL ends a call's message with the caller's rank in the communicator.
fn rccl_rank(mut cursor: Cursor) -> Option<u32> {
    cursor.after(" stream ", b' ')?;
    cursor.after(" task ", b' ')?;
    cursor.number(" globalrank ", 10)?.try_into().ok()
}

fn lifecycle<'a>(text: &str) -> Option<Message<'a>> {
    if text.contains("- Destroy COMPLETE") || text.contains("- Abort COMPLETE") {
        return Some(Message::Destroyed { pointer: pointer(text, "comm")? });
    }
    match text.split_once("- Init ") {
        Some((fields, stage)) if stage.starts_with("START") => init(fields, false).map(Message::Init),
        Some((fields, stage)) if stage.starts_with("COMPLETE") => init(fields, true).map(Message::Init),
        Some(_) => None,
        None => Some(Message::Other),
    }
}

fn init(fields: &str, is_complete: bool) -> Option<Init> {
    // The start of one such line and the end of another may have all fields, and then has some twice.
    if ["comm", "rank", "nranks", "cudaDev", "nvmlDev", "busId", "commId", "parent", "color"]
        .iter()
        .any(|name| fields.split(' ').filter(|word| word == name).count() > 1)
    {
        return None;
    }
    let size = number(fields, "nranks")?;
    let split = match value(fields, "parent") {
        Some(parent) => Some(Split {
            parent_pointer: hexadecimal(parent)?,
            number: number(fields, "splitCount").or_else(|| number(fields, "childCount")),
            color: number(fields, "color")?,
        }),
        None => None,
    };
    Some(Init {
        pointer: pointer(fields, "comm")?,
        rank: number(fields, "rank").filter(|&rank| rank < size)?,
        size,
        device: number(fields, "cudaDev")?,
        nvml_device: number(fields, "nvmlDev"),
        bus_id: pointer(fields, "busId")?,
        id: match value(fields, "commId") {
            Some(id) => Some(hexadecimal(id)?),
            None => None,
        },
        split,
        is_complete,
    })
}

/// Such as `00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA`, or `00/0 : 3 [send] via COLLNET/SHARP/0`.
fn connection(text: &str) -> Option<Connection<'_>> {
    let (channel, rest) = text.split_once(" : ")?;
    let (channel, connector) = channel.split_once('/').unwrap_or((channel, "0"));
    let (ends, route) = rest.split_once(" via ")?;
    let is_sender = ends.ends_with("[receive]");
    let mut words = ends.split(' ');
    let first = words.next()?;
    let (own, peer) = match (words.next(), words.next()) {
        (Some("->"), Some(second)) if is_sender => (second, Some(first)),
        (Some("->"), Some(second)) => (first, Some(second)),
        _ => (first, None),
    };
    let mut far_end =
        FarEnd { rank: None, gpu_number: None, bus_id: None, is_sender, connector: connector.parse().ok()? };
    if let Some(peer) = peer {
        let (rank, gpu) = peer.strip_suffix(']')?.split_once('[')?;
        far_end.rank = Some(rank.parse().ok()?);
        far_end.gpu_number = gpu.parse().ok();
        far_end.bus_id = hexadecimal(gpu);
    }
    Some(Connection {
        rank: own.split('[').next()?.parse().ok()?,
        channel: channel.parse().ok()?,
        far_end,
        transport: transport(route)?,
        gpu_direct: route.starts_with("NET/").then(|| route.contains("/GDRDMA")),
        pointer: pointer(route, "comm"),
    })
}

fn transport(route: &str) -> Option<&str> {
    // NCCL says so until 2.12.
    if route.starts_with("direct shared memory") {
        return Some("SHM");
    }
    let (family, rest) = route.split_once('/')?;
    if matches!(family, "P2P" | "SHM") {
        return Some(family);
    }
    // The device's number follows the network's name, which shows that the name is whole.
    let (network, device) = rest.split_once('/')?;
    let transport = &route[..family.len() + 1 + network.len()];
    let is_name = network.chars().all(|c| c.is_ascii_alphanumeric() || " _-.".contains(c));
    let has_device = device.starts_with(|c: char| c.is_ascii_digit()) && !device.contains(" : ");
    let is_whole = is_name && has_device && transport.len() <= LONGEST_TRANSPORT;
    (matches!(family, "NET" | "COLLNET") && is_whole).then_some(transport)
}

/// `rest` is the message after its first word.
fn is_tuning(rest: &str) -> bool {
    rest.starts_with("Bytes -> ")
        || (rest.starts_with(|c: char| c.is_ascii_digit() || c == '[') && rest.contains(" Bytes -> "))
}

/// Such as `AllReduce: 1024 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..1}`, or `1024 Bytes -> Algo 1 proto 0 time 7.1`.
fn tuning(text: &str) -> Option<Tuning> {
    let (subject, method) = text.split_once(" Bytes -> ")?;
    let (label, bytes) = subject.rsplit_once(' ').unwrap_or(("", subject));
    let (name, engine) = label.split_once(' ').unwrap_or((label, ""));
    let choice = match engine {
        "" => kernel_choice(method)?,
        "[Symmetric]:" => {
            Choice { algorithm: Algorithm::Symmetric, protocol: None, channels: number(method, "nchannels") }
        }
        "[Copy Engine]:" | "[Hierarchical CE]:" => {
            Choice { algorithm: Algorithm::CopyEngine, protocol: None, channels: None }
        }
        _ => return None,
    };
    let has_numbers = method.strip_prefix("Algo ").is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    Some(Tuning { op: op_named(name), bytes: bytes.parse().ok()?, is_share: !has_numbers, choice })
}

fn kernel_choice(method: &str) -> Option<Choice> {
    let mut cursor = Cursor(method);
    let algorithm = Algorithm::Numbered(place_in(&ALGORITHMS, cursor.after("Algo ", b' ')?)? as u8);
    let protocol = place_in(&PROTOCOLS, cursor.after(" proto ", b' ')?)? as u8;
    let channels = cursor.after(" channel{Lo..Hi}={", b'}').and_then(|range| {
        let (low, high) = range.split_once("..")?;
        high.parse::<u16>().ok()?.checked_sub(low.parse().ok()?)?.checked_add(1)
    });
    Some(Choice { algorithm, protocol: Some(protocol), channels })
}

/// `word` is a number, or a name such as `NVLS_TREE`.
fn place_in(names: &[&str], word: &str) -> Option<usize> {
    let by_name = names.iter().position(|name| is_spelt(name, word));
    by_name.or_else(|| word.parse().ok().filter(|&place| place < names.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: &str =
        "AllGather: opCount 1f sendbuff 0x10 recvbuff (nil) count 5 datatype 9 op 0 root 0 comm 0xab [nranks=4]";

    #[test]
    fn a_call_is_whole_or_is_none() {
        for end in ["", " stream (nil)", " stream 0x1 task 0 globalrank 3"] {
            let Message::Call(logged) = parse(&format!("{CALL}{end}")) else { panic!("{end}") };
            assert_eq!((logged.pointer, logged.call.op, logged.call.bytes), (0xab, op::ALL_GATHER, Some(40)));
            assert_eq!(logged.rank, end.contains("globalrank").then_some(3));
        }
        for length in 0..CALL.len() {
            assert!(matches!(parse(&CALL[..length]), Message::Torn | Message::Other), "{length}");
        }
    }

    #[test]
    fn each_releases_tuning_gives_the_whole_size() {
        for (text, algorithm, channels) in [
            ("400 Bytes -> Algo 1 proto 0 time 7.1", "Ring", None),
            ("AllGather: 400 Bytes -> Algo 6 proto 2 time 7.1", "PAT", None),
            (
                "AllGather: 100 Bytes -> Algo COLLNET_DIRECT proto SIMPLE channel{Lo..Hi}={2..5}",
                "CollNetDirect",
                Some(4),
            ),
            ("AllGather [Symmetric]: 100 Bytes -> Kernel AllGather_LL nchannels 3 nthreads 512", "Symmetric", Some(3)),
            ("AllGather [Copy Engine]: 100 Bytes -> cudaMemcpy", "CopyEngine", None),
        ] {
            let Message::Tuning(tuning) = parse(text) else { panic!("{text}") };
            assert_eq!(
                (tuning.bytes(4), tuning.choice.algorithm(), tuning.choice.channels),
                (Some(400), algorithm, channels)
            );
        }
    }

    #[test]
    fn a_connection_has_its_transport_and_the_logging_rank() {
        for (text, transport, rank) in [
            ("Channel 00/0 : 1[1] -> 0[0] via P2P/direct pointer/read", "P2P", 1),
            ("Channel 03 : 2[3b000] -> 0[1a000] via SHM/direct/direct comm 0x1 nRanks 04", "SHM", 2),
            ("Channel 00/1 : 8[0] -> 0[0] [receive] via NET/AWS Libfabric/0/GDRDMA/Shared", "NET/AWS Libfabric", 0),
            ("Channel 01 : 1[3b000] -> 0[1a000] via direct shared memory", "SHM", 1),
            ("CollNet 00/0 : 3 [send] via COLLNET/SHARP/0", "COLLNET/SHARP", 3),
        ] {
            let Message::Connection(connection) = parse(text) else { panic!("{text}") };
            assert_eq!((connection.transport, connection.rank), (transport, rank));
        }
        assert_eq!(parse("Channel 00/0 : 0[0] -> 8[0] [send] via NET/Soc"), Message::Torn);
        assert_eq!(parse("Channel 00/24 : 0 1"), Message::Other);
    }
}
