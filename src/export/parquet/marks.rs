//! The table `marks` of the Parquet export: the stretches of a rank's time that its analysis goes by.

use crate::analysis::table::table;
use crate::model::{Interval, LocalTime, Nanos, Rank, RankData, Step, UserSpan, intern};

const STEP: &str = "step";
const HOST_SPAN: &str = "host_span";
const STREAM_SPAN: &str = "stream_span";
const TRACED: &str = "traced";

table! {
    /// A step, a whole span of the user's, or a time for which the input has all of a rank's kernels.
    #[table(key = "marks", title = "Marks")]
    #[derive(serde::Deserialize)]
    pub struct MarkRow {
        /// The rank's host.
        pub host: Option<String>,
        /// The rank.
        pub rank: Rank,
        /// `step`, `host_span`, `stream_span` or `traced`.
        pub kind: String,
        /// A span's name.
        pub name: Option<String>,
        /// The step that it is, or is in.
        pub step: Option<u64>,
        /// Its start.
        pub start_ns: Nanos,
        /// Its end.
        pub end_ns: Nanos,
        /// When the host began to make a step's calls.
        pub call_start_ns: Option<Nanos>,
        /// When it had made them.
        pub call_end_ns: Option<Nanos>,
        /// How far a polled span's duration may be off.
        pub error_ns: Option<Nanos>,
    }
}

impl MarkRow {
    pub fn all_of(rank: Rank, data: &RankData<LocalTime>) -> impl Iterator<Item = MarkRow> {
        let row = move |kind: &str, interval: Interval<LocalTime>| MarkRow {
            host: data.info.host.clone(),
            rank,
            kind: kind.to_owned(),
            name: None,
            step: None,
            start_ns: interval.start.0,
            end_ns: interval.end.0,
            call_start_ns: None,
            call_end_ns: None,
            error_ns: None,
        };
        let steps = data.steps.iter().map(move |step| MarkRow {
            step: Some(step.number),
            call_start_ns: Some(step.on_host.start.0),
            call_end_ns: Some(step.on_host.end.0),
            ..row(STEP, step.interval)
        });
        let spans = data.user_spans.iter().map(move |span| MarkRow {
            name: Some(span.name.to_owned()),
            step: span.step,
            error_ns: Some(span.error),
            ..row(if span.on_stream { STREAM_SPAN } else { HOST_SPAN }, span.interval)
        });
        steps.chain(spans).chain(data.info.traced.iter().map(move |&traced| row(TRACED, traced)))
    }

    /// Gives it back to its rank. A kind from a later release is skipped.
    pub fn add_to(self, data: &mut RankData<LocalTime>) {
        let interval = Interval::new(LocalTime(self.start_ns), LocalTime(self.end_ns));
        match self.kind.as_str() {
            STEP => {
                let start = self.call_start_ns.map_or(interval.start, LocalTime);
                let on_host = Interval::new(start, self.call_end_ns.map_or(interval.end, LocalTime));
                data.steps.push(Step { number: self.step.unwrap_or(0), interval, on_host });
            }
            HOST_SPAN | STREAM_SPAN => data.user_spans.push(UserSpan {
                name: intern(&self.name.unwrap_or_default()),
                interval,
                step: self.step,
                on_stream: self.kind == STREAM_SPAN,
                error: self.error_ns.unwrap_or(0),
            }),
            TRACED => data.info.traced.push(interval),
            _ => {}
        }
    }
}
