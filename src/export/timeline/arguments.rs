//! What a slice says about its span, in either format.

use crate::model::{Category, Operation, Peer, Span, TimedBy, bus_factor};
use std::borrow::Cow;

pub trait Arguments {
    /// With `identity`.
    fn operation(&mut self, operation: Operation);
    fn number(&mut self, key: &'static str, number: u64);
    fn text(&mut self, key: &'static str, text: &str);
    fn flag(&mut self, key: &'static str);
    fn fraction(&mut self, key: &'static str, value: f64);
    fn peers(&mut self, key: &'static str, peers: &[Peer]);
    fn json(&mut self, key: &'static str, json: &str);
}

pub fn name<'a>(span: &Span<'a>) -> Cow<'a, str> {
    span.cut.map_or(span.name.into(), |cut| format!("{} ({})", span.name, cut.name()).into())
}

pub fn identity(operation: Operation, out: &mut impl Arguments) {
    let digit = |index: usize| b"0123456789abcdef"[(operation.series.comm.0 >> (4 * (17 - index))) as usize & 15];
    let comm: [u8; 18] = std::array::from_fn(|index| if index < 2 { b"0x"[index] } else { digit(index) });
    out.text("comm", str::from_utf8(&comm).unwrap_or_default());
    out.text("op", operation.op.name());
    out.number("seq", operation.seq);
    operation.replay.into_iter().for_each(|replay| out.number("replay", replay.into()));
}

#[inline(always)]
pub fn describe(span: &Span, out: &mut impl Arguments) {
    macro_rules! each {
        ($kind:ident: $($key:literal = $value:expr),*) => { $(if let Some(value) = $value { out.$kind($key, value) })* };
    }
    span.operation.into_iter().for_each(|operation| out.operation(operation));
    each!(number: "bytes" = span.bytes, "lost_events" = span.lost_events, "rsvd" = span.reserved.map(u64::from), "step" = span.step);
    if let Some(method) = span.method {
        out.number("ranks", method.ranks.into());
        each!(text: "dtype" = method.datatype, "algorithm" = method.algorithm, "protocol" = method.protocol);
    }
    if let Some(peer) = span.peer {
        let is_root =
            span.operation.is_some_and(|operation| !operation.op.is_p2p() && span.name == operation.op.name());
        match (if is_root { "root" } else { "peer" }, peer) {
            (key, Peer::Global(rank)) => out.number(key, rank.0.into()),
            (key, Peer::Absent(_)) => out.text(key, &peer.to_string()),
        }
    }
    let any = |peers: &&[Peer]| !peers.is_empty();
    each!(peers: "recv_peers" = Some(span.recv_peers).filter(any), "send_peers" = Some(span.send_peers).filter(any));
    let evidence = span.evidence;
    let timed_by = evidence.timed_by.map(|source| match source {
        TimedBy::Stream => "stream",
        TimedBy::Polled => "polled",
        TimedBy::Plugin => "plugin",
        TimedBy::Proxy => "proxy",
        TimedBy::Host => "host",
    });
    each!(text: "timed_by" = timed_by, "within" = span.within, "cut" = span.cut.map(|cut| cut.name()));
    each!(json: "tags" = span.tags);
    if evidence.errors.any() {
        out.number("start_error_us", evidence.errors.start_us.into());
        each!(number: "end_error_us" = span.cut.is_none().then_some(evidence.errors.end_us.into()));
    }
    if let Some(check) = evidence.check {
        out.fraction("polled_start_us", check.start_us.into());
        out.fraction("polled_end_us", check.end_us.into());
        out.number("polled_start_error_us", check.errors.start_us.into());
        out.number("polled_end_error_us", check.errors.end_us.into());
    }
    let bounds =
        [("end_is_lower_bound", evidence.end_is_lower_bound), ("end_is_upper_bound", evidence.end_is_upper_bound)];
    for (key, holds) in
        [("shared", evidence.shared), bounds[0], bounds[1], ("bypassed_plugin", evidence.bypassed_plugin)]
    {
        if holds {
            out.flag(key);
        }
    }
    each!(fraction: "queued_us" = span.queued.map(|nanos| nanos as f64 / 1e3));
    match (span.bandwidth(), span.operation.zip(span.method).filter(|_| span.category == Category::Collective)) {
        (Some(rate), Some((operation, method))) => {
            out.fraction("algbw_gbps", rate);
            out.fraction("busbw_gbps", rate * bus_factor(operation.op, method.ranks));
        }
        (Some(rate), None) => out.fraction("gbps", rate),
        (None, _) => {}
    }
}
