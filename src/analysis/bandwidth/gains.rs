//! Asks the replay what faster transfers would gain.

use crate::analysis::performance::Group;
use crate::analysis::slowness::problems::Gain;
use crate::analysis::slowness::{Model, Slowness};
use crate::model::Job;
use std::collections::BTreeMap;

/// The transfers of a group are multiplied by the factor.
pub struct SpeedUp<'a> {
    pub group: &'a Group<'a>,
    pub factor: f64,
}

pub struct Gains<'a> {
    pub job: &'a Job,
    pub model: &'a Model,
    pub slowness: &'a Slowness,
}

impl Gains<'_> {
    pub fn of(&self, speed_ups: &[SpeedUp]) -> Option<Gain> {
        if speed_ups.is_empty() || self.slowness.replayed?.ideal.is_none() {
            return None;
        }
        let instances = &self.job.instances;
        let mut change = self.model.graph.no_change();
        change.transfer_factors.resize(self.model.graph.meetings.len(), 1.0);
        // An all-to-all that is made of sends is none of the job's instances, so its communicator's sends stand for it.
        let mut of_sends = BTreeMap::new();
        for SpeedUp { group, factor } in speed_ups {
            let factor = factor.min(1.0) as f32;
            for operation in &group.members {
                let first_entry = operation.instance.entries.start;
                match instances.binary_search_by_key(&first_entry, |instance| instance.entries.start) {
                    Ok(index) => *change.transfer_factors.get_mut(index)? = factor,
                    Err(_) => _ = of_sends.entry(operation.series().comm).or_insert(factor),
                }
            }
        }
        for (instance, own) in instances.iter().zip(&mut change.transfer_factors) {
            if let Some(&factor) = of_sends.get(&instance.series.comm).filter(|_| instance.series.pair.is_some()) {
                *own = factor;
            }
        }
        Some(self.model.gain(self.slowness, &change))
    }
}
