//! A turn among the events of its operation.

use crate::analysis::waits::events::EventId;
use crate::analysis::waits::sites::Stage;
use crate::model::{Rank, Turn};

/// An event of a peer, or of the proxy that talks to it, that a turn needs.
#[derive(Clone, Copy)]
pub struct Need {
    pub event: EventId,
    pub peer: Rank,
    pub stage: Stage,
}

/// A turn's events, and the latest of each kind of event that it needs.
pub struct PlacedTurn<'a> {
    pub turn: &'a Turn,
    pub start: EventId,
    pub ready: EventId,
    pub end: EventId,
    pub data: Option<Need>,
    pub room: Option<Need>,
    /// The end of a sender's copy that its own copy can't overtake.
    pub sender_end: Option<Need>,
    /// It may have waited for a peer whose records don't match its own.
    pub lacks_records: bool,
}
