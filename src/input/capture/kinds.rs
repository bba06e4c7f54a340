//! Keeps one copy of each kind of entry.

use crate::model::Kind;
use rustc_hash::FxHashSet;
use std::borrow::Borrow;
use std::sync::Arc;

/// A job with more kinds than this has few that its processes have in common.
const MOST_LEARNT: usize = 1 << 16;

#[derive(Default)]
pub struct Kinds(FxHashSet<Arc<Kind>>);

impl Kinds {
    pub fn get(&self, kind: &Kind) -> Option<Arc<Kind>> {
        self.0.get(kind).cloned()
    }

    pub fn share(&mut self, kind: impl Into<Arc<Kind>> + Borrow<Kind>) -> Arc<Kind> {
        if let Some(known) = self.get(kind.borrow()) {
            return known;
        }
        let new = kind.into();
        self.0.insert(new.clone());
        new
    }

    /// Adds another replay's kinds, unless it has many already.
    pub fn learn(&mut self, other: Kinds) {
        if self.0.len() < MOST_LEARNT {
            self.0.extend(other.0);
        }
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|kind| Arc::strong_count(kind) > 1);
    }
}
