//! The part of a job that a timeline is to show.

use super::rank::Rank;
use super::span::Category;
use super::time::{Interval, Nanos};
use cclscope_capture::Numbers;

/// How far into an operation a timeline goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Depth {
    Operations,
    Channels,
    Primitives,
    #[default]
    Phases,
}

impl Depth {
    #[inline]
    pub fn reaches(self, category: Category) -> bool {
        let needed = match category {
            Category::Channel | Category::Net | Category::Proxy => Depth::Channels,
            Category::Group | Category::Primitive => Depth::Primitives,
            Category::Wait | Category::Copy => Depth::Phases,
            _ => Depth::Operations,
        };
        self >= needed
    }
}

/// The default selects everything.
#[derive(Clone, Default)]
pub struct Selection {
    /// Since the start of the input.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    pub steps: Option<Numbers>,
    pub ranks: Option<Numbers>,
    /// Ids, names or roles.
    pub comms: Vec<String>,
    pub depth: Depth,
}

impl Selection {
    pub fn has_rank(&self, rank: Rank) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| ranks.has(rank.0))
    }

    pub fn has_step(&self, step: u64) -> bool {
        self.steps.as_ref().is_none_or(|steps| u32::try_from(step).is_ok_and(|step| steps.has(step)))
    }

    /// Whether it leaves out ranks or times, so that operations may lack some of their members.
    pub fn cuts_operations(&self) -> bool {
        self.ranks.is_some() || self.steps.is_some() || self.from.is_some() || self.to.is_some()
    }

    /// The selected time, counted from the start of the input. `of_steps` is the time of the selected steps, or None if
    /// the input has none of them. An error is a sentence for the user.
    pub fn window(&self, of_steps: Option<Interval<Nanos>>) -> Result<Interval<Nanos>, &'static str> {
        let mut window = Interval::new(0, Nanos::MAX);
        if self.steps.is_some() {
            window = of_steps.ok_or("the input has none of these steps")?;
        }
        window.start = window.start.max(self.from.unwrap_or(0));
        window.end = window.end.min(self.to.unwrap_or(Nanos::MAX));
        Ok(window)
    }
}
