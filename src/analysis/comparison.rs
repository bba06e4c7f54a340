//! A measured bandwidth beside the expected one. Findings, facts and tables all speak of it.

use super::diagnosis::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Baseline,
    Peers,
    Model,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Source::Baseline => "baseline",
            Source::Peers => "peers",
            Source::Model => "model",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expected {
    pub nanos: f64,
    pub bus_gbps: f64,
    pub source: Source,
}

/// A group's median transfer beside what was expected of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub workload: Workload,
    pub bus_gbps: f64,
    pub expected: Expected,
}

impl Comparison {
    pub fn share(&self) -> f64 {
        self.bus_gbps / self.expected.bus_gbps
    }
}

/// Why a job's bandwidth could not be judged, or not by what the user gave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unjudged {
    Emulated,
    UnknownHardware,
    /// The operations lack some ranks' times, or are too small, too few or too uneven.
    NoPureTransfers,
    BaselineUnused,
}
