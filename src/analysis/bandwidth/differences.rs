//! Finds ranks whose versions, settings or links are not those of their peers.

use crate::model::setup::Setup;
use crate::model::setup::known_settings::{self, Scope};
use crate::model::{Job, Rank};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Every rank reads these when it makes a communicator, and logs them if they are set. Of any other setting, a log's
/// silence says nothing.
const ALWAYS_LOGGED: [&str; 9] = [
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_IB_DISABLE",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NTHREADS",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aspect {
    Version,
    Setting,
    Link,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub aspect: Aspect,
    pub name: String,
    /// None for a setting that is not set.
    pub value: Option<String>,
    pub usual: Option<String>,
    /// Those that have the usual value.
    pub peers: BTreeSet<Rank>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OddRanks {
    pub ranks: BTreeSet<Rank>,
    pub differences: Vec<Difference>,
}

#[derive(Default)]
struct Found(BTreeMap<BTreeSet<Rank>, Vec<Difference>>);

impl Found {
    /// The usual value is the commonest. Among equals it is no value, and then the lowest rank's.
    fn compare(&mut self, aspect: Aspect, name: &str, values: impl Iterator<Item = (Rank, Option<String>)>) {
        let mut by_value: BTreeMap<Option<String>, BTreeSet<Rank>> = BTreeMap::new();
        for (rank, value) in values {
            by_value.entry(value).or_default().insert(rank);
        }
        let commonest =
            by_value.iter().max_by_key(|(value, ranks)| (ranks.len(), value.is_none(), Reverse(ranks.first())));
        let Some((usual, peers)) = commonest else { return };
        for (value, ranks) in by_value.iter().filter(|(value, _)| *value != usual) {
            let difference = Difference {
                aspect,
                name: name.to_owned(),
                value: value.clone(),
                usual: usual.clone(),
                peers: peers.clone(),
            };
            self.0.entry(ranks.clone()).or_default().push(difference);
        }
    }

    /// Of GPUs of one model, those with fewer lanes or links than the best are odd.
    fn compare_links(&mut self, job: &Job, name: &str, count: fn(&Setup) -> Option<u32>) {
        let mut by_model: BTreeMap<_, BTreeMap<u32, BTreeSet<Rank>>> = BTreeMap::new();
        for (&rank, data) in &job.ranks {
            if let Some(count) = count(&data.info.setup) {
                by_model.entry(data.info.gpu_model()).or_default().entry(count).or_default().insert(rank);
            }
        }
        for mut by_count in by_model.into_values() {
            let Some((most, peers)) = by_count.pop_last() else { continue };
            for (count, ranks) in by_count {
                self.0.entry(ranks).or_default().push(Difference {
                    aspect: Aspect::Link,
                    name: name.to_owned(),
                    value: Some(count.to_string()),
                    usual: Some(most.to_string()),
                    peers: peers.clone(),
                });
            }
        }
    }
}

pub fn find(job: &Job) -> Vec<OddRanks> {
    // A GPU has one set-up here, and several runs may each have had their own.
    if job.comms.iter().filter(|comm| comm.is_benchmark).count() > 1 {
        return Vec::new();
    }
    let setups = || job.ranks.iter().map(|(&rank, data)| (rank, &data.info.setup));
    let mut found = Found::default();
    let mut compare_versions = |name: &str, version: fn(&Setup) -> &Option<String>| {
        let known =
            setups().map(|(rank, setup)| (rank, version(setup).clone())).filter(|(_, version)| version.is_some());
        found.compare(Aspect::Version, name, known);
    };
    compare_versions("the library", |setup| &setup.library);
    compare_versions("the driver", |setup| &setup.driver);
    compare_versions("the driver's API", |setup| &setup.driver_api);
    compare_versions("the runtime", |setup| &setup.runtime);

    let names = BTreeSet::from_iter(setups().flat_map(|(_, setup)| setup.settings.keys()));
    for name in names.into_iter().filter(|name| known_settings::scope(name) == Some(Scope::Job)) {
        // A log that has the driver's version has its process from the start.
        let is_known = |setup: &Setup| {
            let would_be_logged = setup.driver_api.is_some() && ALWAYS_LOGGED.contains(&name.as_str());
            setup.has_all_settings || would_be_logged || setup.settings.contains_key(name)
        };
        let known = setups().filter(|(_, setup)| is_known(setup));
        found.compare(Aspect::Setting, name, known.map(|(rank, setup)| (rank, setup.settings.get(name).cloned())));
    }
    found.compare_links(job, "the PCIe link's width", |setup| setup.gpu.pcie.width);
    found.compare_links(job, "the number of NVLinks that are up", |setup| setup.gpu.nvlinks_up.filter(|&up| up > 0));
    found.0.into_iter().map(|(ranks, differences)| OddRanks { ranks, differences }).collect()
}
