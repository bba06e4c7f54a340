//! A reader's warnings, without repeats.

use rustc_hash::FxHashSet;

#[derive(Clone, Default)]
pub struct Warnings {
    in_order: Vec<String>,
    known: FxHashSet<String>,
}

impl Warnings {
    pub fn add(&mut self, text: impl Into<String>) {
        let text = text.into();
        if self.known.insert(text.clone()) {
            self.in_order.push(text);
        }
    }

    pub fn into_vec(self) -> Vec<String> {
        self.in_order
    }
}
