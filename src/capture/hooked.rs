//! What the hooks around a library such as DeepEP say about its calls. Like all events, these are stored by position.

use crate::Call;
use serde::{Deserialize, Serialize};

/// The `kind` of the [`ExtraEvent`](crate::ExtraEvent) that holds a [`Returned`].
pub(crate) const EVENT_KIND: u32 = 2;

/// Takes the place of a hooked call's `CallEnd`, since other libraries' calls may begin and end inside that call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Returned {
    /// With its final size.
    pub call: Call,
    pub outcome: Outcome,
    pub tokens: Option<Tokens>,
}

/// Unless a call was launched, the next call takes its number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Launched,
    Refused,
    /// It called another collective library, whose call is the operation.
    PassedOn,
}

/// As [`cclscope_tokens`](crate::abi::cclscope_tokens).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    pub token_bytes: u32,
    pub own: u32,
    pub received: u32,
    pub for_experts: u32,
    pub busiest_expert: u32,
    pub for_busiest_expert: u32,
}
