//! Host events of the kinds that came after format 1. Each is stored as a kind, a length and so many bytes, so that a
//! reader can skip one that it doesn't know.

use crate::hooked::{self, Returned};
use crate::streams::{self, StreamEvent};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// No event has this kind.
const UNKNOWN_KIND: u32 = 0;
/// Enough for any event that this release writes.
const MOST_BYTES: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExtraEvent {
    Stream(StreamEvent),
    Returned(Returned),
    /// A later release wrote it.
    Unknown,
}

#[derive(Serialize, Deserialize)]
struct StoredEvent<'a> {
    kind: u32,
    #[serde(serialize_with = "as_bytes")]
    bytes: &'a [u8],
}

/// Writes bytes in one piece, and not one by one.
pub(crate) fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl Serialize for ExtraEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut buffer = [0; MOST_BYTES];
        let stored = match self {
            ExtraEvent::Stream(event) => StoredEvent {
                kind: streams::EVENT_KIND,
                bytes: postcard::to_slice(event, &mut buffer).map_err(serde::ser::Error::custom)?,
            },
            ExtraEvent::Returned(event) => StoredEvent {
                kind: hooked::EVENT_KIND,
                bytes: postcard::to_slice(event, &mut buffer).map_err(serde::ser::Error::custom)?,
            },
            ExtraEvent::Unknown => StoredEvent { kind: UNKNOWN_KIND, bytes: &[] },
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ExtraEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<ExtraEvent, D::Error> {
        let stored = StoredEvent::deserialize(deserializer)?;
        Ok(match stored.kind {
            streams::EVENT_KIND => postcard::from_bytes(stored.bytes).map_or(ExtraEvent::Unknown, ExtraEvent::Stream),
            hooked::EVENT_KIND => postcard::from_bytes(stored.bytes).map_or(ExtraEvent::Unknown, ExtraEvent::Returned),
            _ => ExtraEvent::Unknown,
        })
    }
}
