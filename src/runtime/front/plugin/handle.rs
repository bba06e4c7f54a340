//! Contexts and events' handles. The library keeps them for as long as it likes, uses them after their end, and with
//! PXN takes them to another process. So they are no pointers: each holds all that a later callback needs.

use cclscope_capture::Op;

/// What the runtime wants to know of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wish {
    pub recorded: bool,
    /// In a window, and sampled.
    pub timed: bool,
    pub channels: bool,
    pub net: bool,
    pub captured: bool,
}

/// Finds a context, unless its slot has gone to another communicator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ContextId {
    pub slot: u16,
    /// The communicator's handle.
    pub comm: u32,
}

/// A task's part on one channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChannelWork {
    pub comm: u32,
    pub channel: u8,
    pub tag: u32,
}

/// With a whole word for its variant, it is copied in whole words, which is several times as fast.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
pub enum Handle {
    /// Null, or not one of ours.
    None,
    Context(ContextId),
    /// It ends when its thread is between groups.
    Group {
        slot: u16,
        holds_switch: bool,
        launch: u32,
    },
    /// For a captured call, `seq` is its index among those. For a send or a receive that has no number yet, `op` is
    /// None, and `seq` holds its stream: see `stream_as_seq`.
    Call {
        op: Option<Op>,
        seq: u64,
        wish: Wish,
        ends_span: bool,
    },
    /// `op` is None if its network steps aren't wanted, and `tag` 0 if its channels aren't.
    Task {
        op: Option<Op>,
        seq: u32,
        tag: u32,
    },
    /// A kernel's launch or a copy-engine collective, whose timer the context holds.
    Launch(ContextId),
    Channel(ChannelWork),
    ProxyOp {
        id: u32,
        is_send: bool,
    },
    ProxyStep {
        id: u32,
        is_send: bool,
    },
}

// The widths of the fields.
pub const TAG_BITS: u32 = 24;
const SLOT_BITS: u32 = 16;
const OP_BITS: u32 = 4;
const CALL_SEQ_BITS: u32 = 50;
const CALL_FLAGS: usize = 6;
const CHANNEL_COMM_BITS: u32 = 28;
const UNKNOWN_STREAM: u64 = (1 << CALL_SEQ_BITS) - 1;
const NO_OP: u64 = (1 << OP_BITS) - 1;

/// The top four bits are the kind. No address has the values that these give them.
const KIND_SHIFT: u32 = 60;
const CONTEXT: u64 = 7;
const GROUP: u64 = 8;
const CALL: u64 = 9;
const TASK: u64 = 10;
const LAUNCH: u64 = 11;
const CHANNEL: u64 = 12;
const PROXY_OP: u64 = 13;
const PROXY_STEP: u64 = 14;

// The fields of each kind, from the lowest bits up.
const CONTEXT_FIELDS: [u32; 2] = [SLOT_BITS, u32::BITS];
const GROUP_FIELDS: [u32; 3] = [SLOT_BITS, 1, u32::BITS];
const CALL_FIELDS: [u32; 3] = [OP_BITS, CALL_SEQ_BITS, CALL_FLAGS as u32];
const FLAG_FIELDS: [u32; CALL_FLAGS] = [1; CALL_FLAGS];
const TASK_FIELDS: [u32; 3] = [OP_BITS, u32::BITS, TAG_BITS];
const CHANNEL_FIELDS: [u32; 3] = [CHANNEL_COMM_BITS, u8::BITS, TAG_BITS];
const PROXY_FIELDS: [u32; 2] = [u32::BITS, 1];

#[inline(always)]
fn pack<const N: usize>(widths: [u32; N], values: [u64; N]) -> u64 {
    let mut word = 0;
    for index in (0..N).rev() {
        word = word << widths[index] | values[index] & ((1 << widths[index]) - 1);
    }
    word
}

/// It has a loop because `array::map` is not always inlined, and then costs more than the rest of a callback.
#[inline(always)]
fn unpack<const N: usize>(widths: [u32; N], mut word: u64) -> [u64; N] {
    let mut values = [0; N];
    for index in 0..N {
        values[index] = word & ((1 << widths[index]) - 1);
        word >>= widths[index];
    }
    values
}

#[inline(always)]
fn encode_op(op: Option<Op>) -> u64 {
    op.map_or(NO_OP, |op| u64::from(op.0).min(NO_OP - 1))
}

#[inline(always)]
fn decode_op(code: u64) -> Option<Op> {
    (code != NO_OP).then_some(Op(code as u8))
}

/// A stream's handle is an address or a small number, so it fits. If not, the stream is unknown.
pub fn stream_as_seq(stream: usize) -> u64 {
    (stream as u64).min(UNKNOWN_STREAM)
}

pub fn stream_in_seq(seq: u64) -> Option<usize> {
    (seq != UNKNOWN_STREAM).then_some(seq as usize)
}

impl ContextId {
    #[inline(always)]
    fn encode(self) -> u64 {
        pack(CONTEXT_FIELDS, [self.slot.into(), self.comm.into()])
    }

    #[inline(always)]
    fn decode(word: u64) -> ContextId {
        let [slot, comm] = unpack(CONTEXT_FIELDS, word);
        ContextId { slot: slot as u16, comm: comm as u32 }
    }
}

impl Handle {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        match self {
            Handle::None => 0,
            Handle::Context(id) => CONTEXT << KIND_SHIFT | id.encode(),
            Handle::Group { slot, holds_switch, launch } => {
                GROUP << KIND_SHIFT | pack(GROUP_FIELDS, [slot.into(), holds_switch.into(), launch.into()])
            }
            Handle::Call { op, seq, wish: Wish { recorded, timed, channels, net, captured }, ends_span } => {
                let flags = pack(
                    FLAG_FIELDS,
                    [recorded.into(), timed.into(), channels.into(), net.into(), captured.into(), ends_span.into()],
                );
                CALL << KIND_SHIFT | pack(CALL_FIELDS, [encode_op(op), seq, flags])
            }
            Handle::Task { op, seq, tag } => {
                TASK << KIND_SHIFT | pack(TASK_FIELDS, [encode_op(op), seq.into(), tag.into()])
            }
            Handle::Launch(id) => LAUNCH << KIND_SHIFT | id.encode(),
            Handle::Channel(ChannelWork { comm, channel, tag }) => {
                CHANNEL << KIND_SHIFT | pack(CHANNEL_FIELDS, [comm.into(), channel.into(), tag.into()])
            }
            Handle::ProxyOp { id, is_send } => PROXY_OP << KIND_SHIFT | pack(PROXY_FIELDS, [id.into(), is_send.into()]),
            Handle::ProxyStep { id, is_send } => {
                PROXY_STEP << KIND_SHIFT | pack(PROXY_FIELDS, [id.into(), is_send.into()])
            }
        }
    }

    #[inline(always)]
    pub fn decode(word: u64) -> Handle {
        match word >> KIND_SHIFT {
            CONTEXT => Handle::Context(ContextId::decode(word)),
            GROUP => {
                let [slot, holds_switch, launch] = unpack(GROUP_FIELDS, word);
                Handle::Group { slot: slot as u16, holds_switch: holds_switch != 0, launch: launch as u32 }
            }
            CALL => {
                let [op, seq, flags] = unpack(CALL_FIELDS, word);
                let [recorded, timed, channels, net, captured, ends_span] = unpack(FLAG_FIELDS, flags);
                let wish = Wish {
                    recorded: recorded != 0,
                    timed: timed != 0,
                    channels: channels != 0,
                    net: net != 0,
                    captured: captured != 0,
                };
                Handle::Call { op: decode_op(op), seq, wish, ends_span: ends_span != 0 }
            }
            TASK => {
                let [op, seq, tag] = unpack(TASK_FIELDS, word);
                Handle::Task { op: decode_op(op), seq: seq as u32, tag: tag as u32 }
            }
            LAUNCH => Handle::Launch(ContextId::decode(word)),
            CHANNEL => {
                let [comm, channel, tag] = unpack(CHANNEL_FIELDS, word);
                Handle::Channel(ChannelWork { comm: comm as u32, channel: channel as u8, tag: tag as u32 })
            }
            PROXY_OP => {
                let [id, is_send] = unpack(PROXY_FIELDS, word);
                Handle::ProxyOp { id: id as u32, is_send: is_send != 0 }
            }
            PROXY_STEP => {
                let [id, is_send] = unpack(PROXY_FIELDS, word);
                Handle::ProxyStep { id: id as u32, is_send: is_send != 0 }
            }
            _ => Handle::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_comes_back_whole_and_an_address_is_none() {
        let wish = Wish { recorded: true, timed: false, channels: true, net: false, captured: true };
        for handle in [
            Handle::Context(ContextId { slot: 1023, comm: u32::MAX }),
            Handle::Group { slot: 5, holds_switch: true, launch: u32::MAX - 1 },
            Handle::Call { op: Some(Op(9)), seq: (1 << 50) - 3, wish, ends_span: true },
            Handle::Call { op: None, seq: 0, wish: Wish::default(), ends_span: false },
            Handle::Task { op: Some(Op(0)), seq: u32::MAX, tag: (1 << TAG_BITS) - 2 },
            Handle::Launch(ContextId { slot: 1, comm: 2 }),
            Handle::Channel(ChannelWork { comm: 77, channel: 255, tag: 1 }),
            Handle::ProxyOp { id: u32::MAX, is_send: false },
            Handle::ProxyStep { id: 0, is_send: true },
        ] {
            assert_eq!(Handle::decode(handle.encode()), handle);
        }
        assert_eq!([0, 0x7fff_dead_beef, u64::MAX].map(Handle::decode), [Handle::None; 3]);
    }
}
