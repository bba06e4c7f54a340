//! Numbers that must not be mistaken for each other.

use crate::abi;
use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! units {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);
    )*};
}

units! {
    /// A host's `CLOCK_MONOTONIC`.
    HostNanos(i64);
    /// A device's constant-rate clock. Records have only its low [`abi::CCLSCOPE_TIME_BITS`].
    Ticks(u64);
    /// The same on every rank of a communicator.
    CommId(u64);
    /// A rank within a communicator.
    CommRank(u32);
    /// One of [`abi::cclscope_op`].
    Op(u8);
    /// Bits of [`abi::cclscope_events`].
    EventMask(u8);
}

impl fmt::Display for CommId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#018x}", self.0)
    }
}

impl Op {
    pub const DISPATCH: Op = Op(abi::CCLSCOPE_OP_DISPATCH as u8);
    pub const COMBINE: Op = Op(abi::CCLSCOPE_OP_COMBINE as u8);
    /// Only other tools' files have it.
    pub const BARRIER: Op = Op(242);

    pub fn name(self) -> &'static str {
        match self.0.into() {
            abi::CCLSCOPE_OP_BROADCAST => "broadcast",
            abi::CCLSCOPE_OP_REDUCE => "reduce",
            abi::CCLSCOPE_OP_ALL_GATHER => "all_gather",
            abi::CCLSCOPE_OP_REDUCE_SCATTER => "reduce_scatter",
            abi::CCLSCOPE_OP_ALL_REDUCE => "all_reduce",
            abi::CCLSCOPE_OP_SEND => "send",
            abi::CCLSCOPE_OP_RECV => "recv",
            abi::CCLSCOPE_OP_ALL_TO_ALL => "all_to_all",
            abi::CCLSCOPE_OP_SCATTER => "scatter",
            abi::CCLSCOPE_OP_GATHER => "gather",
            abi::CCLSCOPE_OP_DISPATCH => "dispatch",
            abi::CCLSCOPE_OP_COMBINE => "combine",
            _ if self == Op::BARRIER => "barrier",
            _ => "unknown",
        }
    }

    pub fn is(self, op: abi::cclscope_op) -> bool {
        u32::from(self.0) == op
    }

    pub fn is_p2p(self) -> bool {
        self.is(abi::CCLSCOPE_OP_SEND) || self.is(abi::CCLSCOPE_OP_RECV)
    }

    /// Whether a call of it names a peer or a root.
    pub fn has_peer(self) -> bool {
        use abi::{CCLSCOPE_OP_BROADCAST, CCLSCOPE_OP_GATHER, CCLSCOPE_OP_REDUCE, CCLSCOPE_OP_SCATTER};
        self.is_p2p()
            || matches!(
                self.0.into(),
                CCLSCOPE_OP_BROADCAST | CCLSCOPE_OP_REDUCE | CCLSCOPE_OP_SCATTER | CCLSCOPE_OP_GATHER
            )
    }

    /// Whether its count is per rank, so that its size is that many times larger.
    pub fn counts_per_rank(self) -> bool {
        use abi::{CCLSCOPE_OP_ALL_REDUCE, CCLSCOPE_OP_BROADCAST, CCLSCOPE_OP_REDUCE};
        !self.is_p2p() && !matches!(self.0.into(), CCLSCOPE_OP_ALL_REDUCE | CCLSCOPE_OP_BROADCAST | CCLSCOPE_OP_REDUCE)
    }
}

impl EventMask {
    /// The groups of events, by the names that `CCLSCOPE_EVENTS` takes.
    pub const GROUPS: [(&str, abi::cclscope_events); 6] = [
        ("call", abi::CCLSCOPE_EVENTS_CALL),
        ("collective", abi::CCLSCOPE_EVENTS_COLLECTIVE),
        ("primitive", abi::CCLSCOPE_EVENTS_PRIMITIVE),
        ("phase", abi::CCLSCOPE_EVENTS_PHASE),
        ("net", abi::CCLSCOPE_EVENTS_NET),
        ("user", abi::CCLSCOPE_EVENTS_USER),
    ];

    /// A list of groups, `all` or `none`. A group brings those that it needs.
    pub fn parse(text: &str) -> Option<EventMask> {
        let mut mask = EventMask::default();
        for word in text.split(',').map(|word| word.trim().to_ascii_lowercase()).filter(|word| word != "none") {
            let mut named = EventMask::GROUPS.into_iter().filter(|(name, _)| word == "all" || word == *name).peekable();
            named.peek()?;
            mask = named.fold(mask, |mask, (_, bit)| mask.with(bit));
        }
        // A phase means nothing without its primitive, nor a primitive without its collective.
        if mask.has(abi::CCLSCOPE_EVENTS_PHASE) {
            mask = mask.with(abi::CCLSCOPE_EVENTS_PRIMITIVE);
        }
        if mask.has(abi::CCLSCOPE_EVENTS_PRIMITIVE) {
            mask = mask.with(abi::CCLSCOPE_EVENTS_COLLECTIVE);
        }
        Some(mask)
    }

    /// What `parse` takes, in words.
    pub fn syntax() -> String {
        format!("a list of {}, all or none", EventMask(u8::MAX).names().join(", "))
    }

    /// Whether it has any of `bits`.
    pub fn has(self, bits: abi::cclscope_events) -> bool {
        u32::from(self.0) & bits != 0
    }

    pub fn with(self, bits: abi::cclscope_events) -> EventMask {
        EventMask(self.0 | bits as u8)
    }

    pub fn without(self, bits: abi::cclscope_events) -> EventMask {
        EventMask(self.0 & !bits as u8)
    }

    pub fn names(self) -> Vec<&'static str> {
        EventMask::GROUPS.into_iter().filter(|&(_, bit)| self.has(bit)).map(|(name, _)| name).collect()
    }
}
