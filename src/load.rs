//! From the inputs to one job on one clock.

use crate::model::align::{Corrections, align};
use crate::model::collect::{self, Depth};
use crate::model::job::Job;
use crate::model::matching::{self, Instance};
use crate::model::{RankInfo, Timeline};
use crate::{import, input};
use anyhow::{Result, ensure};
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
pub fn with_progress<T>(timeline: &Timeline, work: impl FnOnce(&dyn Fn(u64)) -> T) -> T {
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

/// With `Depth::Ranks` a capture's operations are read only if its clocks or other inputs call for that.
pub fn load(inputs: &[PathBuf], attempt: Option<usize>, npkit_header: Option<&Path>, depth: Depth) -> Result<Loaded> {
    let input::Found { streams, foreign, warnings } = input::find(inputs)?;
    let mut job = Job::default();
    let timeline = if streams.is_empty() && !foreign.is_empty() {
        ensure!(attempt.is_none_or(|attempt| attempt == 1), "there is no such attempt: only captures have several");
        job.warnings = warnings;
        None
    } else {
        let timeline = Timeline::new(streams, attempt, warnings)?;
        let clocks: BTreeSet<String> = timeline.ranks().into_iter().map(|RankInfo { clock, .. }| clock).collect();
        let depth = if clocks.len() > 1 || !foreign.is_empty() { depth.max(Depth::Operations) } else { depth };
        with_progress(&timeline, |progress| collect::collect(&timeline, &mut job, depth, progress));
        Some(timeline)
    };
    let is_mixed = !foreign.is_empty();
    let dump = import::read(foreign, npkit_header, &mut job)?;
    dump.iter().for_each(|dump| dump.collect(&mut job, depth));
    if is_mixed {
        import::merge(&mut job);
    }
    let instances = matching::instances(&mut job);
    let corrections = align(&mut job, &instances);
    Ok(Loaded { timeline, dump, job, instances, corrections })
}
