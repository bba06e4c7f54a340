//! Remembers the user's spans that each operation was called in, until the operation's span on the GPU is drawn.

use crate::input::capture::operations::Participation;
use crate::model::{Operation, intern};
use rustc_hash::FxHashMap;

/// Most calls of a long job never get a span on the GPU. They are forgotten after one to two times so many later calls.
const GENERATION: usize = 1 << 18;

#[derive(Default)]
pub struct Scopes {
    newer: FxHashMap<Participation, &'static str>,
    older: FxHashMap<Participation, &'static str>,
}

impl Scopes {
    /// `names` are those of the spans around the call, outermost first.
    pub fn add<'a>(&mut self, operation: Operation, names: impl Iterator<Item = &'a str>) {
        let names = Vec::from_iter(names.map(|name| name.replace('/', "|")));
        if names.is_empty() {
            return;
        }
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(Participation::of(operation), intern(&names.join("/")));
    }

    pub fn get(&self, operation: Operation) -> Option<&'static str> {
        let participation = Participation::of(operation);
        self.newer.get(&participation).or_else(|| self.older.get(&participation)).copied()
    }
}
