//! What one rank has waited for so far, and how long it has been in operations.

use crate::model::{Entry, Nanos, Rank, Series};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// Runs of this many waits, and of its powers, have their causes summed once and kept. A rank of many communicators has
/// many waits between two operations of one, and would otherwise go through them all for each operation.
const RUN_LENGTH: usize = 16;

/// A rank that others waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub rank: Rank,
    /// It was late among ranks that do the same work. Otherwise its work may just be more, as a pipeline stage's is.
    pub is_among_equals: bool,
}

/// How much a cause accounts for: a share of one wait, or the nanoseconds of several.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attribution {
    pub cause: Cause,
    pub amount: f64,
}

/// Time spent waiting, by the kind of its cause.
#[derive(Clone, Copy, Default)]
pub struct Waited {
    pub among_equals: Nanos,
    pub otherwise: Nanos,
}

impl Waited {
    pub fn for_kind_of(self, cause: Cause) -> Nanos {
        if cause.is_among_equals { self.among_equals } else { self.otherwise }
    }

    pub fn total(self) -> Nanos {
        self.among_equals.saturating_add(self.otherwise)
    }
}

/// What a rank did since its latest operation of some series.
#[derive(Clone, Copy, Default)]
pub struct Interlude {
    pub waited: Waited,
    /// All its time in operations.
    pub busy: Nanos,
    /// The sum of the squares of the errors in that time, which come from polling.
    pub squared_error: f64,
}

/// A rank's totals at some point.
#[derive(Clone, Copy, Default)]
struct Totals {
    waits: usize,
    busy: Nanos,
    squared_error: f64,
}

#[derive(Clone, Copy)]
struct PastWait {
    /// Its index among the job's waits.
    index: usize,
    /// The rank's waits up to and with this one.
    so_far: Waited,
}

#[derive(Default)]
pub struct History {
    waits: Vec<PastWait>,
    now: Totals,
    after_latest: FxHashMap<Series, Totals>,
    /// The nanoseconds by cause, for the runs of `waits` that have been asked for.
    runs: FxHashMap<Range<usize>, Vec<Attribution>>,
}

/// Gives the shares of the causes of the job's wait with an index.
pub type SharesOf<'a> = &'a dyn Fn(usize) -> &'a [Attribution];

impl History {
    pub fn add_wait(&mut self, index: usize, waited: Waited) {
        let before = self.waited_in_first(self.waits.len());
        let so_far = Waited {
            among_equals: before.among_equals.saturating_add(waited.among_equals),
            otherwise: before.otherwise.saturating_add(waited.otherwise),
        };
        self.waits.push(PastWait { index, so_far });
        self.now.waits = self.waits.len();
    }

    /// Call this after `add_wait` for the same operation.
    pub fn add_operation(&mut self, entry: &Entry, series: Series) {
        self.now.busy = self.now.busy.saturating_add(entry.gpu.map_or(0, |gpu| gpu.nanos()));
        self.now.squared_error += (entry.errors.start() as f64).powi(2) + (entry.errors.end() as f64).powi(2);
        self.after_latest.insert(series, self.now);
    }

    pub fn since(&self, series: Series) -> Interlude {
        let then = self.after(series);
        let before = self.waited_in_first(then.waits);
        let now = self.waited_in_first(self.waits.len());
        Interlude {
            waited: Waited {
                among_equals: now.among_equals - before.among_equals,
                otherwise: now.otherwise - before.otherwise,
            },
            busy: self.now.busy - then.busy,
            squared_error: self.now.squared_error - then.squared_error,
        }
    }

    /// The nanoseconds that it waited for each cause since its latest operation of a series. A cause may come repeatedly.
    pub fn causes_since(&mut self, series: Series, shares_of: SharesOf) -> Vec<Attribution> {
        let mut found = Vec::new();
        let mut start = self.after(series).waits;
        while start < self.waits.len() {
            let mut length = 1;
            while start.is_multiple_of(length * RUN_LENGTH) && start + length * RUN_LENGTH <= self.waits.len() {
                length *= RUN_LENGTH;
            }
            self.add_causes(start..start + length, shares_of, &mut found);
            start += length;
        }
        found
    }

    /// The length of `run` is a power of `RUN_LENGTH`.
    fn add_causes(&mut self, run: Range<usize>, shares_of: SharesOf, found: &mut Vec<Attribution>) {
        if run.len() == 1 {
            let nanos = self.waited_in_first(run.end).total() - self.waited_in_first(run.start).total();
            for share in shares_of(self.waits[run.start].index) {
                found.push(Attribution { cause: share.cause, amount: nanos as f64 * share.amount });
            }
            return;
        }
        if !self.runs.contains_key(&run) {
            let length = run.len() / RUN_LENGTH;
            let mut parts = Vec::new();
            for start in run.clone().step_by(length) {
                self.add_causes(start..start + length, shares_of, &mut parts);
            }
            self.runs.insert(run.clone(), sum_by_cause(parts));
        }
        found.extend(&self.runs[&run]);
    }

    fn after(&self, series: Series) -> Totals {
        self.after_latest.get(&series).copied().unwrap_or_default()
    }

    fn waited_in_first(&self, count: usize) -> Waited {
        self.waits[..count].last().map(|wait| wait.so_far).unwrap_or_default()
    }
}

/// In the order of the causes.
pub fn sum_by_cause(parts: Vec<Attribution>) -> Vec<Attribution> {
    let mut sums: BTreeMap<Cause, f64> = BTreeMap::new();
    for part in parts {
        *sums.entry(part.cause).or_default() += part.amount;
    }
    sums.into_iter().map(|(cause, amount)| Attribution { cause, amount }).collect()
}
