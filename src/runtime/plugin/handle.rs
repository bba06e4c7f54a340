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

/// With a tag of its own it is copied in whole words, which is several times as fast.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
pub enum Handle {
    /// Null, or not one of ours.
    None,
    Context {
        slot: u16,
        comm: u32,
    },
    /// It ends when its thread is between groups.
    Group {
        slot: u16,
        holds_switch: bool,
        launch: u32,
    },
    /// `op` is None for a send or a receive that has no number yet. For a captured call, `seq` is its index among those.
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
    Launch {
        slot: u16,
        comm: u32,
    },
    Channel {
        comm: u32,
        channel: u8,
        tag: u32,
    },
    ProxyOp {
        id: u32,
        is_send: bool,
    },
    ProxyStep {
        id: u32,
        is_send: bool,
    },
}

pub const TAG_BITS: u32 = 24;
const NO_OP: u64 = 15;

/// Fields with their widths, from the lowest bits up. The top four bits are the kind, and no address has those set.
#[inline(always)]
fn pack<const N: usize>(kind: u64, fields: [(u64, u32); N]) -> u64 {
    fields.iter().rfold(0, |word, &(value, bits)| word << bits | value & ((1 << bits) - 1)) | kind << 60
}

#[inline(always)]
fn unpack<const N: usize>(mut word: u64, widths: [u32; N]) -> [u64; N] {
    widths.map(|bits| {
        let value = word & ((1 << bits) - 1);
        word >>= bits;
        value
    })
}

impl Handle {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        let code = |op: Option<Op>| (op.map_or(NO_OP, |op| u64::from(op.0).min(NO_OP - 1)), 4);
        let flag = |on: bool| (u64::from(on), 1);
        match self {
            Handle::None => 0,
            Handle::Context { slot, comm } => pack(7, [(slot.into(), 16), (comm.into(), 32)]),
            Handle::Group { slot, holds_switch, launch } => {
                pack(8, [(slot.into(), 16), flag(holds_switch), (launch.into(), 32)])
            }
            Handle::Call { op, seq, wish: Wish { recorded, timed, channels, net, captured }, ends_span } => pack(
                9,
                [
                    code(op),
                    (seq, 50),
                    flag(recorded),
                    flag(timed),
                    flag(channels),
                    flag(net),
                    flag(captured),
                    flag(ends_span),
                ],
            ),
            Handle::Task { op, seq, tag } => pack(10, [code(op), (seq.into(), 32), (tag.into(), TAG_BITS)]),
            Handle::Launch { slot, comm } => pack(11, [(slot.into(), 16), (comm.into(), 32)]),
            Handle::Channel { comm, channel, tag } => {
                pack(12, [(comm.into(), 28), (channel.into(), 8), (tag.into(), TAG_BITS)])
            }
            Handle::ProxyOp { id, is_send } => pack(13, [(id.into(), 32), flag(is_send)]),
            Handle::ProxyStep { id, is_send } => pack(14, [(id.into(), 32), flag(is_send)]),
        }
    }

    #[inline(always)]
    pub fn decode(word: u64) -> Handle {
        let op = |code: u64| (code != NO_OP).then_some(Op(code as u8));
        let ([slot, comm], [id, is_send]) = (unpack(word, [16, 32]), unpack(word, [32, 1]));
        let (slot, comm, id, is_send) = (slot as u16, comm as u32, id as u32, is_send != 0);
        match word >> 60 {
            7 => Handle::Context { slot, comm },
            8 => {
                let [_, holds_switch, launch] = unpack(word, [16, 1, 32]);
                Handle::Group { slot, holds_switch: holds_switch != 0, launch: launch as u32 }
            }
            9 => {
                let [code, seq, flags] = unpack(word, [4, 50, 6]);
                let [recorded, timed, channels, net, captured, ends_span] = unpack(flags, [1; 6]).map(|flag| flag != 0);
                Handle::Call { op: op(code), seq, wish: Wish { recorded, timed, channels, net, captured }, ends_span }
            }
            10 => {
                let [code, seq, tag] = unpack(word, [4, 32, TAG_BITS]);
                Handle::Task { op: op(code), seq: seq as u32, tag: tag as u32 }
            }
            11 => Handle::Launch { slot, comm },
            12 => {
                let [comm, channel, tag] = unpack(word, [28, 8, TAG_BITS]);
                Handle::Channel { comm: comm as u32, channel: channel as u8, tag: tag as u32 }
            }
            13 => Handle::ProxyOp { id, is_send },
            14 => Handle::ProxyStep { id, is_send },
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
            Handle::Context { slot: 1023, comm: u32::MAX },
            Handle::Group { slot: 5, holds_switch: true, launch: u32::MAX - 1 },
            Handle::Call { op: Some(Op(9)), seq: (1 << 50) - 3, wish, ends_span: true },
            Handle::Call { op: None, seq: 0, wish: Wish::default(), ends_span: false },
            Handle::Task { op: Some(Op(0)), seq: u32::MAX, tag: (1 << TAG_BITS) - 2 },
            Handle::Launch { slot: 1, comm: 2 },
            Handle::Channel { comm: 77, channel: 255, tag: 1 },
            Handle::ProxyOp { id: u32::MAX, is_send: false },
            Handle::ProxyStep { id: 0, is_send: true },
        ] {
            assert_eq!(Handle::decode(handle.encode()), handle);
        }
        assert_eq!([0, 0x7fff_dead_beef, u64::MAX].map(Handle::decode), [Handle::None; 3]);
    }
}
