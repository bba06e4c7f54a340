//! Captures from a later release, with events that this one doesn't know.

use crate::harness::Job;
use crate::synthetic::Writer;
use crate::timeline::Timeline;
use cclscope_capture::Header;

/// The start of a batch of one event of thread 1, at time 0.
const HOST_BATCH: [u8; 4] = [1, 1, 1, 0];
/// The variants of a batch and of a host event that have a kind and a length.
const EXTRA_BATCH: u8 = 2;
const EXTRA_EVENT: u8 = 13;
const UNKNOWN: u8 = 99;

/// A chunk of two spans with `bytes`, which hold one event, between them. A chunk with a third span follows it.
fn timeline_with(bytes: &[u8]) -> Timeline {
    let mut writer = Writer::new("a", 0, Some(0), "", None);
    let start = writer.bytes.len();
    writer.span(100, 110).span(200, 210).flush(250);
    let chunk = writer.bytes.split_off(start);
    let (header, payload) = chunk.split_at(Header::SIZE);
    let (first_span, second_span) = payload.split_at(payload.len() / 2);
    let payload = [first_span, bytes, second_span].concat();

    // The offsets are those of docs/capture-format.md.
    let mut header = header.to_vec();
    header[8..12].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[44] += 1;
    header[52..56].copy_from_slice(&crc32fast::hash(&payload).to_le_bytes());
    let checksum = crc32fast::hash(&header[..56]);
    header[56..].copy_from_slice(&checksum.to_le_bytes());
    writer.bytes.extend([header, payload].concat());

    let job = Job::new();
    writer.span(300, 310).flush(350).save(&job);
    job.timeline()
}

#[test]
fn an_unknown_event_or_batch_with_a_length_is_skipped_and_counted() {
    let event = [&HOST_BATCH[..], &[EXTRA_EVENT, UNKNOWN, 2, 0xff, 0xff]].concat();
    for bytes in [&event[..], &[EXTRA_BATCH, UNKNOWN, 2, 0xff, 0xff]] {
        let timeline = timeline_with(bytes);
        assert_eq!(timeline.named("span").len(), 3);
        timeline.assert_warns("reading them takes a newer cclscope: 1");
    }
}

#[test]
fn an_unknown_event_or_batch_without_a_length_costs_only_the_rest_of_its_chunk() {
    let event = [&HOST_BATCH[..], &[UNKNOWN]].concat();
    for bytes in [&event[..], &[UNKNOWN]] {
        let timeline = timeline_with(bytes);
        assert_eq!(timeline.named("span").len(), 2);
        timeline.assert_warns("reading them takes a newer cclscope: 3");
        timeline.assert_warns("each marked where it happened: 3");
    }
}
