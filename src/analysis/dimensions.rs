//! Communication by the dimension of parallelism that it serves, and how much of it compute hides.

use super::facts::Fact;
use super::figures::{Sample, micros, percent};
use super::intervals::Cover;
use super::table::table;
use crate::model::{Activity, Entry, Interval, Job, Nanos, Rank};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

table! {
    /// Each row covers the communicators of one dimension of parallelism, averaged over the ranks. The table is empty
    /// if the job's communicators have no roles.
    #[table(key = "dimensions", title = "Communication by dimension, for the mean rank")]
    pub struct DimensionRow {
        /// The communicators' role, such as `tp`, or `other`.
        pub dimension: String,
        /// The number of ranks that have operations in this dimension.
        pub ranks: u64,
        /// The number of operations for each rank.
        pub operations: u64,
        /// The total size of a rank's operations.
        pub bytes: u64,
        /// The time during which at least one of these operations was on the GPU.
        pub comm_us: Option<f64>,
        /// The part of `comm_us` during which compute kernels were being traced.
        pub traced_comm_us: Option<f64>,
        /// The part of `traced_comm_us` during which no compute kernel ran.
        pub exposed_us: Option<f64>,
        /// The part of `traced_comm_us` that overlapped with a compute kernel.
        pub hidden_us: Option<f64>,
        /// `exposed_us` as a share of `traced_comm_us`.
        pub exposed_pct: Option<f64>,
    }
}

#[derive(Default)]
struct Dimension {
    operations: u64,
    bytes: u64,
    /// For each rank, its time in this dimension's operations.
    times: Vec<Nanos>,
    /// For each rank with compute kernels: the part of that while they were traced, and the part that they cover.
    traced: Vec<Nanos>,
    hidden: Vec<Nanos>,
}

fn mean(times: &[Nanos]) -> Option<Nanos> {
    Sample::from_iter(times.iter().copied()).mean()
}

impl Dimension {
    fn mean_exposed(&self) -> Option<Nanos> {
        Some(mean(&self.traced)? - mean(&self.hidden)?)
    }

    fn row(&self, name: &str) -> DimensionRow {
        let ranks = self.times.len() as u64;
        let traced = mean(&self.traced);
        let exposed = self.mean_exposed();
        DimensionRow {
            dimension: name.to_owned(),
            ranks,
            operations: self.operations / ranks,
            bytes: self.bytes / ranks,
            comm_us: mean(&self.times).filter(|&nanos| nanos > 0).map(micros),
            traced_comm_us: traced.map(micros),
            exposed_us: exposed.map(micros),
            hidden_us: mean(&self.hidden).map(micros),
            exposed_pct: exposed.zip(traced).and_then(|(exposed, traced)| percent(exposed as f64, traced as f64)),
        }
    }
}

fn dimension_of<'a>(job: &'a Job, entry: &Entry) -> &'a str {
    // Frameworks pass activations over any group that has both stages, so only the hooks' spans tell.
    let in_pipeline_span = entry.within.is_some_and(|within| within.ends_with("-send") || within.ends_with("-recv"));
    if entry.op.is_p2p() && in_pipeline_span {
        "pp"
    } else {
        job.comm(entry.series.comm).role.as_deref().unwrap_or("other")
    }
}

#[derive(Default)]
pub struct Dimensions<'a>(BTreeMap<&'a str, Dimension>);

impl<'a> Dimensions<'a> {
    pub fn new(job: &'a Job) -> Dimensions<'a> {
        let mut dimensions = Dimensions::default();
        if job.comms.iter().all(|comm| comm.role.as_deref().is_none_or(|role| role == "world")) {
            return dimensions;
        }
        let mut intervals: FxHashMap<Rank, BTreeMap<&str, Vec<Interval>>> = FxHashMap::default();
        for entry in &job.entries {
            let name = dimension_of(job, entry);
            let dimension = dimensions.0.entry(name).or_default();
            dimension.operations += 1;
            dimension.bytes = dimension.bytes.saturating_add(entry.bytes.unwrap_or(0));
            intervals.entry(entry.rank).or_default().entry(name).or_default().extend(entry.gpu);
        }
        for (rank, by_dimension) in intervals {
            dimensions.add_rank(job, rank, by_dimension);
        }
        dimensions
    }

    fn add_rank(&mut self, job: &Job, rank: Rank, by_dimension: BTreeMap<&'a str, Vec<Interval>>) {
        let data = &job.ranks[&rank];
        let compute_kernels = data.tasks.iter().filter(|task| task.activity == Activity::Compute);
        let compute = Cover::from_iter(compute_kernels.map(|task| task.interval));
        let traced = Cover::from_iter(data.info.traced.iter().copied());
        for (name, intervals) in by_dimension {
            let communication = Cover::from_iter(intervals);
            let dimension = self.0.entry(name).or_default();
            dimension.times.push(communication.nanos());
            if !compute.is_empty() {
                dimension.traced.push(communication.nanos_shared_with(&traced));
                dimension.hidden.push(communication.nanos_shared_with(&compute));
            }
        }
    }

    pub fn rows(&self) -> Vec<DimensionRow> {
        self.0.iter().map(|(name, dimension)| dimension.row(name)).collect()
    }

    pub fn fact(&self) -> Option<Fact> {
        let exposed = self.0.iter().filter_map(|(&name, dimension)| Some((dimension.mean_exposed()?, name)));
        let (nanos, name) = exposed.max()?;
        (nanos > 0).then(|| Fact::MostExposed { dimension: name.to_owned(), nanos })
    }
}
