//! From the inputs to one job on one clock.

use crate::model::align::{Corrections, align};
use crate::model::collect::{self, Depth};
use crate::model::job::Job;
use crate::model::matching::{self, Instance};
use crate::model::selection::Selection;
use crate::model::{Progress, RankInfo, Timeline};
use crate::{import, input};
use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// A smaller capture is done before a progress bar could be read.
const LONG_WORK_BYTES: u64 = 2 << 20;

pub struct Loaded {
    /// If any input is a capture.
    pub timeline: Option<Timeline>,
    pub dump: Option<import::npkit::Dump>,
    pub job: Job,
    pub instances: Vec<Instance>,
    pub corrections: Corrections,
}

/// Shows a bar while `work` replays the capture.
pub fn with_progress<T>(timeline: &Timeline, work: impl FnOnce(Progress) -> T) -> T {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%, {eta} left").expect("the template is valid");
    let bar = if timeline.size() < LONG_WORK_BYTES {
        ProgressBar::hidden()
    } else {
        ProgressBar::new(timeline.size()).with_style(style)
    };
    let outcome = work(&|bytes| bar.inc(bytes));
    bar.finish_and_clear();
    outcome
}

#[derive(Default)]
pub struct Request<'a> {
    pub attempt: Option<usize>,
    pub npkit_header: Option<&'a Path>,
    pub selection: Selection,
}

/// The Python package names a trace `....PID.torch.json`. That of a process of another attempt is no part of this one.
fn is_of_attempt(path: &Path, timeline: &Timeline) -> bool {
    let pid = || path.file_name()?.to_str()?.strip_suffix(".torch.json")?.rsplit('.').next()?.parse().ok();
    pid().is_none_or(|pid| timeline.has_process(pid))
}

/// The selected time, in nanoseconds since the origin. `steps` is that of the selected steps.
pub fn window(selection: &Selection, steps: impl FnOnce() -> Option<(i64, i64)>) -> Result<(i64, i64)> {
    let (from, to) =
        if selection.steps.is_some() { steps().context("the input has none of these steps")? } else { (0, i64::MAX) };
    Ok((from.max(selection.from.unwrap_or(0)), to.min(selection.to.unwrap_or(i64::MAX))))
}

/// With `Depth::Ranks` a capture's operations are read only if its clocks or other inputs call for that.
pub fn load(inputs: &[PathBuf], request: &Request, depth: Depth) -> Result<Loaded> {
    let input::Found { streams, mut foreign, warnings } = input::find(inputs)?;
    let (mut job, selection) = (Job::default(), &request.selection);
    let timeline = if streams.is_empty() && !foreign.is_empty() {
        ensure!(
            request.attempt.is_none_or(|attempt| attempt == 1),
            "there is no such attempt: only captures have several"
        );
        job.warnings = warnings;
        None
    } else {
        let mut timeline = Timeline::new(streams, request.attempt, warnings)?;
        foreign.retain(|(_, path)| is_of_attempt(path, &timeline));
        let window = window(selection, || timeline.steps(|step| selection.has_step(step)))?;
        timeline.narrow(|rank| selection.has_rank(rank), window);
        let chosen = timeline.ranks().into_iter().filter(|info| selection.has_rank(info.rank.0));
        let clocks: BTreeSet<String> = chosen.map(|RankInfo { clock, .. }| clock).collect();
        let least = if !foreign.is_empty() {
            Depth::Operations
        } else if clocks.len() > 1 {
            Depth::Clocks
        } else {
            depth
        };
        with_progress(&timeline, |progress| {
            collect::collect(&timeline, &mut job, depth.max(least), |rank| selection.has_rank(rank), progress)
        });
        Some(timeline)
    };
    let is_mixed = !foreign.is_empty();
    let dump = import::read(foreign, request.npkit_header, depth < Depth::Everything, &mut job)?;
    dump.iter().for_each(|dump| dump.collect(&mut job, depth));
    if is_mixed {
        import::merge(&mut job);
        job.entries.retain(|entry| selection.has_rank(entry.rank));
        job.ranks.retain(|&rank, _| selection.has_rank(rank));
    }
    ensure!(selection.ranks.is_none() || !job.ranks.is_empty(), "the input has none of these ranks");
    // A report has no more use for the capture, which takes memory while it is mapped.
    let timeline = timeline.filter(|_| depth < Depth::Everything);
    let instances = matching::instances(&mut job);
    let is_partial =
        selection.ranks.is_some() || selection.steps.is_some() || selection.from.or(selection.to).is_some();
    if !is_partial {
        matching::report_gaps(&mut job, &instances);
    }
    let corrections = align(&mut job, &instances);
    Ok(Loaded { timeline, dump, job, instances, corrections })
}

/// A job of a capture alone.
pub fn from_timeline(timeline: &Timeline) -> (Job, Vec<Instance>) {
    let mut job = Job::default();
    collect::collect(timeline, &mut job, Depth::Everything, |_| true, &drop);
    let instances = matching::instances(&mut job);
    align(&mut job, &instances);
    (job, instances)
}
