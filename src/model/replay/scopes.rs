//! The user's spans that each operation was called in, until its span on the GPU is drawn.

use crate::model::job::word;
use crate::model::{JoinKey, Operation};
use cclscope_capture::{CommRank, Op};
use rustc_hash::FxHashMap;

/// Most calls of a long job never get such a span. They are forgotten after so many later ones, or twice as many.
const GENERATION: usize = 1 << 18;

type Id = (JoinKey, CommRank, Op);

#[derive(Default)]
pub struct Scopes([FxHashMap<Id, &'static str>; 2]);

fn id(operation: Operation) -> Id {
    (operation.key(), operation.member, operation.op)
}

impl Scopes {
    pub fn add<'a>(&mut self, operation: Option<Operation>, names: impl Iterator<Item = &'a str>) {
        let names = Vec::from_iter(names.map(|name| name.replace('/', "|")));
        let Some(operation) = operation.filter(|_| !names.is_empty()) else { return };
        if self.0[0].len() >= GENERATION {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(id(operation), word(&names.join("/")));
    }

    pub fn get(&self, operation: Operation) -> Option<&'static str> {
        self.0.iter().find_map(|scopes| scopes.get(&id(operation))).copied()
    }
}
