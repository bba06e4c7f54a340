//! What a slice says about its span, in either format.

use super::encoder::Slice;
use crate::model::{Category, Evidence, Operation, Peer, Routing, Span, TimedBy, op};
use std::borrow::Cow;

pub trait Arguments {
    /// Writes what `identity` does. A format may keep that for the operation's next span.
    fn operation(&mut self, operation: Operation);
    fn number(&mut self, key: &'static str, number: u64);
    fn text(&mut self, key: &'static str, text: &str);
    fn flag(&mut self, key: &'static str);
    fn fraction(&mut self, key: &'static str, value: f64);
    fn peers(&mut self, key: &'static str, peers: &[Peer]);
    fn json(&mut self, key: &'static str, json: &str);

    #[inline(always)]
    fn number_if_known(&mut self, key: &'static str, number: Option<u64>) {
        if let Some(number) = number {
            self.number(key, number);
        }
    }

    #[inline(always)]
    fn text_if_known(&mut self, key: &'static str, text: Option<&str>) {
        if let Some(text) = text {
            self.text(key, text);
        }
    }

    #[inline(always)]
    fn flag_if(&mut self, key: &'static str, holds: bool) {
        if holds {
            self.flag(key);
        }
    }
}

#[inline(always)]
pub fn name<'a>(span: &Span<'a>) -> Cow<'a, str> {
    match span.cut {
        None => span.name.into(),
        Some(cut) => format!("{} ({})", span.name, cut.name()).into(),
    }
}

pub fn identity(operation: Operation, out: &mut impl Arguments) {
    // This is what `CommId` displays, without the cost of a formatter.
    let mut comm = *b"0x0000000000000000";
    for (place, digit) in comm[2..].iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[(operation.counter.comm.0 >> (4 * place)) as usize & 15];
    }
    out.text("comm", str::from_utf8(&comm).unwrap_or_default());
    out.text("op", operation.op.name());
    out.number("seq", operation.seq);
    out.number_if_known("replay", operation.replay.map(u64::from));
}

#[inline(always)]
pub fn describe(slice: Slice, out: &mut impl Arguments) {
    let span = slice.span;
    if let Some(operation) = span.operation {
        out.operation(operation);
    }
    out.number_if_known("bytes", span.bytes);
    out.number_if_known("lost_events", span.lost_events);
    out.number_if_known("rsvd", span.reserved.map(u64::from));
    out.number_if_known("step", span.step);
    if let Some(method) = span.method {
        out.number("ranks", method.ranks.into());
        out.text_if_known("dtype", method.datatype);
        out.text_if_known("algorithm", method.algorithm);
        out.text_if_known("protocol", method.protocol);
    }
    describe_peers(span, out);
    if let Some(routing) = span.routing {
        describe_routing(routing, out);
    }
    out.text_if_known("timed_by", span.evidence.timed_by.map(timer_name));
    out.text_if_known("within", span.within);
    out.text_if_known("cut", span.cut.map(|cut| cut.name()));
    if let Some(tags) = span.tags {
        out.json("tags", tags);
    }
    describe_doubts(span, out);
    if let Some(nanos) = span.queued {
        out.fraction("queued_us", nanos as f64 / 1e3);
    }
    describe_bandwidth(slice, out);
}

#[inline(always)]
fn describe_peers(span: &Span, out: &mut impl Arguments) {
    if let Some(peer) = span.peer {
        let is_root =
            span.operation.is_some_and(|operation| !operation.op.is_p2p() && span.name == operation.op.name());
        let key = if is_root { "root" } else { "peer" };
        match peer {
            Peer::Global(rank) => out.number(key, rank.0.into()),
            Peer::Absent(_) => out.text(key, &peer.to_string()),
        }
    }
    if !span.recv_peers.is_empty() {
        out.peers("recv_peers", span.recv_peers);
    }
    if !span.send_peers.is_empty() {
        out.peers("send_peers", span.send_peers);
    }
}

fn describe_routing(routing: &Routing, out: &mut impl Arguments) {
    let Routing::Counted(tokens) = routing else { return out.flag("hides_routing") };
    out.number("own_tokens", tokens.own.into());
    out.number("received_tokens", tokens.received.into());
    out.number("expert_tokens", tokens.for_experts.into());
    out.number("busiest_expert", tokens.busiest_expert.into());
    out.number("busiest_expert_tokens", tokens.for_busiest_expert.into());
}

fn timer_name(timed_by: TimedBy) -> &'static str {
    match timed_by {
        TimedBy::Stream => "stream",
        TimedBy::Polled => "polled",
        TimedBy::Plugin => "plugin",
        TimedBy::Proxy => "proxy",
        TimedBy::Host => "host",
    }
}

#[inline(always)]
fn describe_doubts(span: &Span, out: &mut impl Arguments) {
    let Evidence { errors, check, shared, end_is_lower_bound, end_is_upper_bound, bypassed_plugin, .. } = span.evidence;
    if errors.any() {
        out.number("start_error_us", errors.start_us.into());
        out.number_if_known("end_error_us", span.cut.is_none().then_some(errors.end_us.into()));
    }
    if let Some(check) = check {
        out.fraction("polled_start_us", check.start_us.into());
        out.fraction("polled_end_us", check.end_us.into());
        out.number("polled_start_error_us", check.errors.start_us.into());
        out.number("polled_end_error_us", check.errors.end_us.into());
    }
    out.flag_if("shared", shared);
    out.flag_if("end_is_lower_bound", end_is_lower_bound);
    out.flag_if("end_is_upper_bound", end_is_upper_bound);
    out.flag_if("bypassed_plugin", bypassed_plugin);
}

#[inline(always)]
fn describe_bandwidth(Slice { span, start, end, .. }: Slice, out: &mut impl Arguments) {
    let Some(rate) = span.bandwidth(end - start) else { return };
    match (span.category, &span.operation, &span.method) {
        (Category::Collective, Some(operation), Some(method)) => {
            out.fraction("algbw_gbps", rate);
            out.fraction("busbw_gbps", rate * op::bus_factor(operation.op, method.ranks));
        }
        _ => out.fraction("gbps", rate),
    }
}
