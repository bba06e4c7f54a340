//! Decodes a data chunk as far as this release can, and counts the events that it can't.

use crate::polled::{self, Edges};
use crate::{Batch, ExtraEvent, HostEvent};
use serde::Deserialize;

/// The position of [`Batch::Host`] among the variants.
const HOST_BATCH: u32 = 1;

/// What could be read of a data chunk's payload.
pub struct Contents<'a> {
    pub batches: Vec<Batch<'a>>,
    /// Unknown events that had a length, so that nothing else was lost with them.
    pub skipped: u64,
    /// Set if the decoding had to stop before the chunk's end.
    pub rest: Option<Unread>,
}

/// The end of a chunk, from the first thing in it that could not be decoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unread {
    pub events: u64,
    /// It begins with a malformed event, and not with one of an unknown kind.
    pub is_damaged: bool,
}

/// How a [`Batch::Host`] begins.
#[derive(Deserialize)]
struct HostBatchStart {
    variant: u32,
    thread: u32,
    events: usize,
}

impl<'a> Contents<'a> {
    /// `events` is the count in the chunk's header.
    pub fn decode(mut payload: &'a [u8], events: u64) -> Contents<'a> {
        let mut batches = Vec::new();
        let mut failure = None;
        while !payload.is_empty() && failure.is_none() {
            match postcard::take_from_bytes(payload) {
                Ok((batch, rest)) => {
                    batches.push(batch);
                    payload = rest;
                }
                Err(error) => {
                    batches.extend(start_of_host_batch(payload));
                    failure = Some(error);
                }
            }
        }
        let mut skipped = batches.iter().map(unknown_host_events).sum();
        // Counting a ring's records takes a pass over them, so only a chunk that needs it pays for it.
        let uncounted = || batches.iter().map(known_events).fold(events, u64::saturating_sub);
        // serde reports an unknown variant as a custom error.
        let rest =
            failure.map(|error| Unread { events: uncounted(), is_damaged: error != postcard::Error::SerdeDeCustom });
        if rest.is_none() && batches.iter().any(is_unknown) {
            skipped = uncounted().saturating_add(skipped);
        }
        Contents { batches, skipped, rest }
    }
}

/// The events before the first undecodable one, if `bytes` begin with a batch of host events.
fn start_of_host_batch(bytes: &[u8]) -> Option<Batch<'static>> {
    let (start, mut bytes) = postcard::take_from_bytes::<HostBatchStart>(bytes).ok()?;
    if start.variant != HOST_BATCH {
        return None;
    }
    let mut events = Vec::new();
    while events.len() < start.events
        && let Ok((event, rest)) = postcard::take_from_bytes(bytes)
    {
        events.push(event);
        bytes = rest;
    }
    Some(Batch::Host { thread: start.thread, events })
}

fn is_unknown(batch: &Batch) -> bool {
    matches!(batch, Batch::Extra { kind, .. } if *kind != polled::BATCH_KIND)
}

fn unknown_host_events(batch: &Batch) -> u64 {
    let Batch::Host { events, .. } = batch else { return 0 };
    events.iter().filter(|(_, event)| matches!(event, HostEvent::Extra(ExtraEvent::Unknown))).count() as u64
}

/// What the batch adds to its chunk's count of events, or 0 if its kind is unknown.
fn known_events(batch: &Batch) -> u64 {
    match batch {
        Batch::Ring { lost, records, .. } => lost.saturating_add(records.iter().count() as u64),
        Batch::Host { events, .. } => events.iter().map(|(_, event)| event.count()).fold(0, u64::saturating_add),
        Batch::Extra { kind: polled::BATCH_KIND, bytes } => {
            Edges::decode(bytes).map_or(0, |edges| edges.edges.len() as u64)
        }
        Batch::Extra { .. } => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::streams::{GpuEvent, GpuStream, StreamEvent};
    use crate::{DataChunk, HostNanos, Record, Ticks};

    const MARK: HostEvent = HostEvent::Mark { name: 9 };
    /// As they are stored: the time since the event before, the variant, and its fields.
    const STORED_MARK: &[u8] = &[0, 7, 9];
    const EXTRA_VARIANT: u8 = 13;

    fn host_batch(events: &[&[u8]]) -> Vec<u8> {
        [&[HOST_BATCH as u8, 5, events.len() as u8], &events.concat()[..]].concat()
    }

    fn host_events(contents: &Contents) -> Vec<HostEvent> {
        let mut all = Vec::new();
        for batch in &contents.batches {
            if let Batch::Host { events, .. } = batch {
                all.extend(events.iter().map(|(_, event)| event.clone()));
            }
        }
        all
    }

    #[test]
    fn an_unknown_event_with_a_length_loses_nothing_else() {
        let unknown_kind = [0, EXTRA_VARIANT, 99, 3, 0xff, 0xff, 0xff];
        let unknown_stream_event = [0, EXTRA_VARIANT, 1, 2, 99, 0];
        let payload = host_batch(&[STORED_MARK, &unknown_kind, &unknown_stream_event, STORED_MARK]);
        let contents = Contents::decode(&payload, 4);
        let unknown = HostEvent::Extra(ExtraEvent::Unknown);
        assert_eq!(host_events(&contents), [MARK, unknown.clone(), unknown, MARK]);
        assert_eq!(contents.skipped, 2);
        assert_eq!(contents.rest, None);
    }

    #[test]
    fn fields_that_were_added_to_a_known_event_are_ignored() {
        let payload = host_batch(&[&[0, EXTRA_VARIANT, 1, 5, 1, 8, 3, 4, 77]]);
        let record = StreamEvent::Record { event: GpuEvent(8), stream: GpuStream { ordinal: 3, handle: 4 } };
        assert_eq!(host_events(&Contents::decode(&payload, 1)), [HostEvent::from(record)]);
    }

    #[test]
    fn the_events_of_an_unknown_batch_with_a_length_are_counted() {
        let payload = [host_batch(&[STORED_MARK]), vec![2, 99, 2, 0xff, 0xff], host_batch(&[STORED_MARK])].concat();
        let contents = Contents::decode(&payload, 7);
        assert_eq!(host_events(&contents), [MARK, MARK]);
        assert_eq!(contents.skipped, 5);
        assert_eq!(contents.rest, None);
    }

    #[test]
    fn an_unknown_event_without_a_length_keeps_all_that_came_before_it() {
        let mut chunk = DataChunk::default();
        chunk.add_records(0, 10, &[Record { time: Ticks(1), code: 2, payload: 3 }]);
        chunk.add_host_events(5, [(HostNanos(0), HostEvent::Lost(4))]);
        let payload = [chunk.payload, host_batch(&[STORED_MARK, &[0, 99, 1], STORED_MARK])].concat();
        let contents = Contents::decode(&payload, chunk.events + 3);
        assert_eq!(host_events(&contents), [HostEvent::Lost(4), MARK]);
        assert_eq!(contents.rest, Some(Unread { events: 2, is_damaged: false }));
    }

    #[test]
    fn an_unknown_batch_without_a_length_keeps_all_that_came_before_it() {
        let payload = [host_batch(&[STORED_MARK]), vec![99, 1, 2], host_batch(&[STORED_MARK])].concat();
        let contents = Contents::decode(&payload, 6);
        assert_eq!(host_events(&contents), [MARK]);
        assert_eq!(contents.rest, Some(Unread { events: 5, is_damaged: false }));
    }

    #[test]
    fn a_batch_that_is_cut_short_is_damage() {
        let payload = host_batch(&[STORED_MARK, &[0, 7]]);
        let contents = Contents::decode(&payload, 2);
        assert_eq!(host_events(&contents), [MARK]);
        assert_eq!(contents.rest, Some(Unread { events: 1, is_damaged: true }));
    }
}
