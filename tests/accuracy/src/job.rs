//! All that one seed decides.

use crate::faults::Fault;
use crate::layout::Layout;
use crate::planting::{Pairing, Planted, plant};
use crate::program::Program;
use crate::random::Random;
use crate::recording::Depth;
use crate::training::write_program;
use crate::workload::Workload;
use std::fmt;

pub struct Job {
    pub seed: u64,
    pub program: Program,
    pub depth: Depth,
    pub planted: Vec<Planted>,
}

impl Job {
    /// None if the seed's job has more ranks.
    pub fn draw(seed: u64, most_ranks: usize, pairing: Pairing) -> Option<Job> {
        let mut random = Random::new(&[seed]);
        let layout = Layout::draw(&mut random);
        if layout.ranks() > most_ranks {
            return None;
        }
        let depth = Depth::draw(&layout, &mut random);
        let workload = Workload::draw(&layout, &mut random);
        let program = write_program(layout, workload, &mut random);
        let planted = plant(&program, pairing, &mut random);
        Some(Job { seed, program, depth, planted })
    }

    pub fn faults(&self) -> Vec<Fault> {
        self.planted.iter().map(|planted| planted.fault.clone()).collect()
    }
}

/// A long list of ranks is cut short.
pub fn list_ranks(ranks: &[usize]) -> String {
    match ranks {
        [first, second, _, _, .., last] => format!("[{first}, {second} .. {last}] ({})", ranks.len()),
        _ => format!("{ranks:?}"),
    }
}

impl fmt::Display for Job {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "seed {}: {} | {} | planted", self.seed, self.program.layout, self.depth)?;
        if self.planted.is_empty() {
            write!(out, " nothing")?;
        }
        for Planted { fault, cost } in &self.planted {
            write!(out, " {} {} {:.1}%", fault.kind, list_ranks(&fault.ranks), 100.0 * cost)?;
            if let Some(cause) = fault.cause() {
                write!(out, " \"{cause}\"")?;
            }
            if fault.steps.len() < self.program.layout.steps {
                write!(out, " in steps {:?}", fault.steps)?;
            }
            write!(out, " (strength {:.2});", fault.strength)?;
        }
        Ok(())
    }
}
