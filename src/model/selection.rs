//! The part of a job that a timeline is to show.

use super::{Category, Span};
use cclscope_capture::Numbers;

/// How far into an operation a timeline goes.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Level {
    /// Whole operations, and spans of the host, of other tools and of your own
    Operations,
    /// Also each channel, and the network
    Channels,
    /// Also each group and primitive
    Primitives,
    /// Also each wait and copy
    #[default]
    Phases,
}

#[derive(Clone, Default)]
pub struct Selection {
    /// Nanoseconds since the start of the input.
    pub from: Option<i64>,
    pub to: Option<i64>,
    pub steps: Option<Numbers>,
    pub ranks: Option<Numbers>,
    /// Ids, names or roles.
    pub comms: Vec<String>,
    pub level: Level,
}

impl Selection {
    pub fn has_rank(&self, rank: u32) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| ranks.has(rank))
    }

    pub fn has_step(&self, step: u64) -> bool {
        self.steps.as_ref().is_none_or(|steps| u32::try_from(step).is_ok_and(|step| steps.has(step)))
    }

    pub fn reaches(&self, span: &Span) -> bool {
        self.level
            >= match span.category {
                Category::Channel | Category::Net | Category::Proxy => Level::Channels,
                Category::Group | Category::Primitive => Level::Primitives,
                Category::Wait | Category::Copy => Level::Phases,
                _ => Level::Operations,
            }
    }
}
