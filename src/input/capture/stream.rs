//! Deals a recording's processes out to the sinks, and replays them on all cores.

use super::kinds::Kinds;
use super::numbering::{Numbering, Survey};
use super::operations::{CommIndices, Folder, Handover, Sampling};
use super::process::Process;
use super::recording::{Excerpt, Recording};
use super::replay::{Interleaving, Output, Replayed, Tally};
use super::setup;
use super::summary::summarise;
use crate::model::{CommInfo, Content, Nanos, Progress, RankInfo, Sink, Summary};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, HashMap};
use std::io;

/// Between two checkpoints, each sink that writes in order gets the spans of about so many bytes.
const ROUND_BYTES: u64 = 64 << 10;
/// It also runs ahead of the other sinks by so long at most.
const ROUND_NANOS: Nanos = 100_000_000;
/// A capture with fewer rounds is written before a second sink would pay.
const LEAST_PARALLEL_ROUNDS: u64 = 8;
/// With more sinks, the one thread that writes can't keep up.
const MOST_ORDERED_SINKS: usize = 8;

const ALL_CONTENT: [Content; 4] =
    [Content::Operations, Content::MeasuredSpans, Content::Primitives, Content::DrawnSpans];

pub fn run(recording: &Recording, sinks: &mut [&mut dyn Sink], progress: Progress) -> io::Result<Summary> {
    let comms = announce_comms(recording, sinks[0]);
    if !ALL_CONTENT.iter().any(|&content| sinks[0].wants(content)) {
        return Ok(Summary { start: Some(recording.origin), ..Summary::default() });
    }
    let numbering = &number_replays(recording, progress)?;
    let mut streaming = Streaming { recording, numbering, comms: &comms, kinds: Kinds::default(), progress };
    let mut handover = Handover::new(sinks[0].most_entries());
    let tally = if sinks[0].writes_in_order() {
        streaming.in_order_of_time(sinks, &mut handover)?
    } else {
        streaming.process_by_process(sinks, &mut handover)?
    };
    handover.finish(sinks[0]);
    for &rank in &tally.aborted {
        sinks[0].rank(rank, RankInfo { aborted: true, ..RankInfo::default() });
    }
    for (rank, info) in &tally.last_states {
        sinks[0].rank(*rank, info.clone());
    }
    Ok(summarise(recording, tally))
}

/// How many bytes a stream reads. A capture with graphs is first read whole, to number their replays.
pub fn bytes_to_read(recording: &Recording) -> u64 {
    let surveyed = if survey(recording).is_some() { recording.whole().map(Excerpt::bytes).sum() } else { 0 };
    surveyed + recording.chosen().map(Excerpt::bytes).sum::<u64>()
}

/// How many sinks that write in order a stream can keep busy.
pub fn most_ordered_sinks(recording: &Recording) -> usize {
    // All lanes of a rank must go to one sink, and processes are dealt out by their lowest rank.
    let has_one_rank_each = recording.chosen().all(|excerpt| recording.ranks.all_of(excerpt.process).count() == 1);
    if !has_one_rank_each || bytes_to_read(recording) < LEAST_PARALLEL_ROUNDS * ROUND_BYTES {
        return 1;
    }
    rayon::current_num_threads().min(recording.chosen().count()).min(MOST_ORDERED_SINKS)
}

/// Tells the sink of each communicator once, in order of their first appearance.
fn announce_comms(recording: &Recording, sink: &mut dyn Sink) -> CommIndices {
    let mut ids = Vec::new();
    let mut infos = FxHashMap::default();
    for process in &recording.processes {
        for comm in process.comms.values() {
            let info = infos.entry(comm.id).or_insert_with(|| {
                ids.push(comm.id);
                let lane_name = Some(recording.ranks.comm_name(comm.id));
                CommInfo { name: comm.id.to_string(), lane_name, ..CommInfo::default() }
            });
            info.size = Some(comm.size);
            let rank = recording.ranks.peer(comm.id, comm.rank).global();
            info.members.extend(rank);
            info.wiring.extend(rank.zip(setup::wiring(process, comm.handle)));
            if info.role.is_none() {
                info.role = process.role(comm.handle).map(str::to_owned);
            }
            if info.library.is_none() && !comm.library.is_empty() {
                info.library = Some(comm.library.clone());
            }
        }
    }
    for info in infos.values_mut() {
        setup::sum_up(info);
    }
    ids.into_iter().filter_map(|id| Some((id, sink.comm(infos.remove(&id)?)))).collect()
}

/// None if no call was captured in a graph.
fn survey(recording: &Recording) -> Option<Survey> {
    Survey::new(recording.processes.iter().flat_map(Process::captured_operations))
}

fn number_replays(recording: &Recording, progress: Progress) -> io::Result<Numbering> {
    let Some(mut survey) = survey(recording) else { return Ok(Numbering::default()) };
    let by_calls = Numbering::default();
    for excerpt in recording.whole() {
        Interleaving::new(recording, &by_calls, &[excerpt], Output::new(&mut survey, None)).run(progress)?;
    }
    Ok(survey.finish())
}

fn pass_on_turn(turn: Vec<Replayed>, handover: &mut Handover, sink: &mut dyn Sink, tally: &mut Tally) {
    for replayed in turn {
        handover.pass_on(replayed.operations, sink);
        tally.absorb(replayed.tally);
    }
}

/// What all sinks' replays have in common.
struct Streaming<'a> {
    recording: &'a Recording,
    numbering: &'a Numbering,
    comms: &'a CommIndices,
    /// Those that earlier turns have met.
    kinds: Kinds,
    progress: Progress<'a>,
}

impl<'a> Streaming<'a> {
    fn start<'s>(&'s self, excerpts: &[Excerpt<'s>], sink: &'s mut dyn Sink, sampling: Sampling) -> Interleaving<'s> {
        let wants_operations = sink.wants(Content::Operations);
        let folder = wants_operations.then(|| Folder::new(&self.recording.ranks, self.comms, &self.kinds, sampling));
        Interleaving::new(self.recording, self.numbering, excerpts, Output::new(sink, folder))
    }

    /// In each turn, each sink gets one process. Only the first sink takes operations, so if there are others it takes
    /// those of the last turn while they work.
    fn process_by_process(&mut self, sinks: &mut [&mut dyn Sink], handover: &mut Handover) -> io::Result<Tally> {
        let mut tally = Tally::default();
        let mut last_turn = Vec::new();
        let (first, others) = sinks.split_first_mut().expect("there is at least one sink");
        for turn in Vec::from_iter(self.recording.chosen()).chunks(others.len().max(1)) {
            let sampling = handover.sampling;
            let mut pass_on =
                |first: &mut dyn Sink| pass_on_turn(std::mem::take(&mut last_turn), handover, first, &mut tally);
            let results = if others.is_empty() {
                pass_on(*first);
                self.one_turn(turn, std::slice::from_mut(first), sampling)
            } else {
                rayon::join(|| pass_on(*first), || self.one_turn(turn, others, sampling)).1
            };
            last_turn = results?;
            for replayed in &mut last_turn {
                self.kinds.learn(std::mem::take(&mut replayed.operations.new_kinds));
            }
        }
        pass_on_turn(last_turn, handover, *first, &mut tally);
        Ok(tally)
    }

    fn one_turn(&self, turn: &[Excerpt], sinks: &mut [&mut dyn Sink], sampling: Sampling) -> io::Result<Vec<Replayed>> {
        turn.par_iter().zip(sinks).map(|(&excerpt, sink)| self.one_process(excerpt, *sink, sampling)).collect()
    }

    fn one_process(&self, excerpt: Excerpt, sink: &mut dyn Sink, sampling: Sampling) -> io::Result<Replayed> {
        self.start(&[excerpt], sink, sampling).run(self.progress)
    }

    /// The sinks go through the time side by side, and their checkpoints take turns.
    fn in_order_of_time(&self, sinks: &mut [&mut dyn Sink], handover: &mut Handover) -> io::Result<Tally> {
        let shares = self.deal_out_ranks(sinks.len());
        let mut interleavings = Vec::new();
        for (sink, share) in sinks.iter_mut().zip(shares) {
            interleavings.push(self.start(&share, *sink, handover.sampling));
        }
        // Running on one of the pool's threads saves two switches of thread in each round.
        rayon::scope(|_| self.run_rounds(&mut interleavings))?;
        let results = interleavings.into_iter().map(Interleaving::finish).collect::<io::Result<Vec<_>>>()?;
        let mut tally = Tally::default();
        for replayed in results {
            handover.pass_on(replayed.operations, sinks[0]);
            tally.absorb(replayed.tally);
        }
        Ok(tally)
    }

    /// Returns each sink's processes. The ranks go to the sinks in turn.
    fn deal_out_ranks(&self, sinks: usize) -> Vec<Vec<Excerpt<'a>>> {
        let Recording { ranks, .. } = self.recording;
        let present = BTreeSet::from_iter(self.recording.chosen().map(|excerpt| ranks.of_process(excerpt.process)));
        let sink_of_rank = HashMap::<_, _>::from_iter(present.into_iter().zip((0..sinks).cycle()));
        let mut shares = vec![Vec::new(); sinks];
        for excerpt in self.recording.chosen() {
            shares[sink_of_rank[&ranks.of_process(excerpt.process)]].push(excerpt);
        }
        shares
    }

    fn run_rounds(&self, interleavings: &mut [Interleaving]) -> io::Result<()> {
        while let Some(earliest) = interleavings.iter().filter_map(Interleaving::next_time).min() {
            let until = earliest + ROUND_NANOS;
            (self.progress)(interleavings.par_iter_mut().map(|each| each.advance(until, ROUND_BYTES)).sum());
            for interleaving in interleavings.iter_mut() {
                interleaving.checkpoint()?;
            }
        }
        Ok(())
    }
}
