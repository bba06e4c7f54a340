//! Turns the processes and the benchmarks of the chosen run into ranks, communicators, calls and warnings.

use super::benchmark::Benchmark;
use super::calls;
use super::choice::{LoggedRun, TestedProcesses};
use super::comms::{self, LoggedComm, LoggedComms};
use super::contents::{CommCalls, LogContents};
use super::nccl_warnings::{self, Warner};
use super::process::{LineNumber, LoggedProcess};
use super::ranks::{LogRanks, ProcessDevice};
use super::results::{self, TestRun};
use super::scan::Scanned;
use super::splices;
use super::transports::{self, Transports};
use super::wording::{count_of, some_of};
use crate::model::setup::{Setup, Wiring};
use crate::model::{CommInfo, Rank, RankInfo, rank_list};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// Of each kind of warning about a communicator or a test, so many are given.
const MOST_OF_A_KIND: usize = 5;
const MOST_ABOUT_TESTS: usize = 50;

pub struct Builder<'a> {
    pub scanned: Scanned,
    pub comms: LoggedComms,
    pub run: &'a LoggedRun,
    pub tested: &'a TestedProcesses,
    /// Those of the files.
    pub names: &'a [String],
    /// The ranks that other inputs know.
    pub known_ranks: BTreeMap<Rank, &'a RankInfo>,
}

/// The contents, and whether their ranks are numbered as the job numbers them.
pub struct Built {
    pub contents: LogContents,
    /// These don't matter if another input has the calls.
    pub call_warnings: Vec<String>,
    pub are_ranks_guessed: bool,
}

impl Builder<'_> {
    pub fn build(self) -> Built {
        let Builder { mut scanned, comms, run, tested, names, known_ranks } = self;
        let benchmarks = std::mem::take(&mut scanned.benchmarks);
        let tests = if run.is_tests { test_runs(&benchmarks, names) } else { Vec::new() };
        let damage = Damage::of(&scanned, &run.processes);
        let processes = &mut scanned.processes[..];

        let mut ranks = LogRanks::default();
        adopt_known_ranks(&mut ranks, processes, &run.processes, &known_ranks);
        let tests_ranks =
            Vec::from_iter(tests.iter().zip(tested).map(|(test, tested)| rank_test(&mut ranks, test, tested)));
        let indices = comms_of_run(processes, &run.processes, &comms);
        let logged = Vec::from_iter(indices.iter().map(|&index| &comms.all[index]));
        ranks.add_logged(processes, &run.processes, &logged);

        add_setups(&mut ranks, processes, &run.processes, &damage);

        let mut contents =
            LogContents { warnings: nccl_warned(processes, &run.processes, &ranks), ..LogContents::default() };
        contents.warnings.extend(damage.warnings());
        contents.warnings.extend(setup_warnings(processes, &logged, &ranks, &damage));
        let transports = transports::find(processes, &run.processes, &comms);
        let transports = Vec::from_iter(indices.iter().map(|&index| &transports[index]));
        contents.warnings.extend(transports_warning(&logged, &transports));

        let mut doubts = Vec::new();
        for (comm, transports) in logged.iter().zip(transports) {
            let info = comm_info(processes, comm, transports, &ranks);
            if damage.torn > 0 {
                splices::remove_calls(processes, comm);
            }
            let taken = calls::take(processes, comm, &ranks, damage.is_none());
            contents.comms.push(CommCalls { info, lists: taken.lists });
            doubts.extend(taken.doubts);
        }
        let mut call_warnings = bounded(doubts, MOST_OF_A_KIND);
        call_warnings.extend(left_out_warnings(processes, &run.processes));
        call_warnings.extend(inferred_warning(&logged));

        let places = FxHashMap::from_iter(indices.iter().enumerate().map(|(place, &index)| (index, place)));
        for ((test, tested), test_ranks) in tests.iter().zip(tested).zip(tests_ranks) {
            match tested_comm(processes, &comms, test, tested).and_then(|index| places.get(&index)) {
                Some(&place) => test.join(&mut contents.comms[place]),
                None => contents.comms.push(test.own_comm(&test_ranks)),
            }
        }
        contents.warnings.extend(bounded(tests.iter().flat_map(TestRun::warnings).collect(), MOST_ABOUT_TESTS));
        contents.notes = notes(&contents, tests.len());
        contents.make_names_unique();
        contents.ranks = ranks.infos;
        Built { contents, call_warnings, are_ranks_guessed: ranks.are_guessed }
    }
}

/// How many of a run's lines show that others are lost.
struct Damage {
    torn: u64,
    deduplicated: u64,
}

impl Damage {
    fn of(scanned: &Scanned, chosen: &[usize]) -> Damage {
        let processes = chosen.iter().map(|&index| &scanned.processes[index]);
        let first = processes.clone().map(|process| process.first_line).min().unwrap_or(0);
        let last = processes.map(|process| process.last_line).max().unwrap_or(0);
        let count = |lines: &[LineNumber]| lines.iter().filter(|line| (first..=last).contains(line)).count() as u64;
        Damage { torn: count(&scanned.torn_lines), deduplicated: count(&scanned.deduplicated_lines) }
    }

    fn is_none(&self) -> bool {
        self.torn == 0 && self.deduplicated == 0
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.torn > 0 {
            warnings.push(format!(
                "NCCL's messages are torn in {} of the log, so counts may be short. NCCL_DEBUG_FILE=nccl.%h.%p.log keeps them whole",
                count_of(self.torn, "line")
            ));
        }
        if self.deduplicated > 0 {
            warnings.push(
                "Ray has dropped lines that look alike, so ranks and calls are missing. Set RAY_DEDUP_LOGS=0"
                    .to_owned(),
            );
        }
        warnings
    }
}

fn test_runs<'a>(benchmarks: &'a [Benchmark], names: &[String]) -> Vec<TestRun<'a>> {
    let mut tests = Vec::new();
    for of_file in benchmarks.chunk_by(|a, b| a.file == b.file) {
        for (benchmark, number) in of_file.iter().zip(1..) {
            let name = &names[benchmark.file];
            tests.push(TestRun::new(
                benchmark,
                if of_file.len() == 1 { name.clone() } else { format!("{name} #{number}") },
            ));
        }
    }
    tests
}

fn rank_test(ranks: &mut LogRanks, test: &TestRun, tested: &[Option<usize>]) -> Vec<Rank> {
    let devices = test.devices();
    let of_devices = ranks.add_tested(&devices);
    for ((device, &rank), &process) in devices.iter().zip(&of_devices).zip(tested) {
        if let Some(process) = process {
            ranks.set(ProcessDevice { process, device: device.number }, rank);
        }
    }
    of_devices
}

/// The communicator that NCCL's messages describe for a test.
fn tested_comm(
    processes: &[LoggedProcess],
    comms: &LoggedComms,
    test: &TestRun,
    tested: &[Option<usize>],
) -> Option<usize> {
    let mut members = comms::members(processes, tested.iter().flatten().copied());
    members.find(|member| Some(member.of(processes).size) == test.size).map(|member| comms.by_member[&member])
}

/// A process that drives one GPU has the rank that another input gives its host and pid.
fn adopt_known_ranks(
    ranks: &mut LogRanks,
    processes: &[LoggedProcess],
    chosen: &[usize],
    known: &BTreeMap<Rank, &RankInfo>,
) {
    let mut by_process: FxHashMap<_, Vec<Rank>> = FxHashMap::default();
    for (&rank, info) in known {
        // NCCL prints a host's name without its domain.
        let host = info.host.as_deref().and_then(|host| host.split('.').next());
        by_process.entry((host, info.pid)).or_default().push(rank);
    }
    for member in comms::members(processes, chosen.iter().copied()) {
        let process = &processes[member.process];
        if let Some(&[rank]) = by_process.get(&(process.host.split('.').next(), Some(process.pid))).map(Vec::as_slice) {
            ranks.set(ProcessDevice::of(processes, member), rank);
        }
    }
}

fn add_setups(ranks: &mut LogRanks, processes: &[LoggedProcess], chosen: &[usize], damage: &Damage) {
    let mut values: BTreeMap<&String, BTreeSet<&String>> = BTreeMap::new();
    for (name, value) in chosen.iter().flat_map(|&index| &processes[index].setup.settings) {
        values.entry(name).or_default().insert(value);
    }
    let mut seen = BTreeSet::new();
    for member in comms::members(processes, chosen.iter().copied()) {
        let rank = ranks.of(processes, member);
        let Some(info) = ranks.infos.get_mut(&rank) else { continue };
        let process = &processes[member.process];
        // Each run of nccl-tests has its own process on a GPU, and the rank keeps only what all have in common.
        if !seen.insert(rank) {
            info.setup.settings.retain(|name, value| process.setup.settings.get(name) == Some(value));
            info.setup.library.take_if(|library| process.library.as_ref() != Some(library));
            continue;
        }
        let mut setup = Setup { library: process.library.clone(), ..process.setup.clone() };
        setup.gpu.bus_id = member.of(processes).init.map(|init| bus_address(init.bus_id));
        // A lost or torn line must not make a rank seem to have another setting or version than its peers.
        if !damage.is_none() {
            setup.settings.retain(|name, _| values[name].len() == 1);
            setup.library = None;
            setup.driver_api = None;
        }
        info.setup.fill(setup);
    }
}

/// NCCL prints the digits of a PCI address without its separators.
fn bus_address(id: u64) -> String {
    format!("{:04x}:{:02x}:{:02x}.{:x}", id >> 20, (id >> 12) & 0xff, (id >> 4) & 0xff, id & 0xf)
}

fn wiring(
    processes: &[LoggedProcess],
    comm: &LoggedComm,
    transports: &Transports,
    ranks: &LogRanks,
) -> BTreeMap<Rank, Wiring> {
    let mut all = BTreeMap::new();
    for &member in &comm.members {
        let membership = member.of(processes);
        if let Some(connections) = membership.rank.and_then(|rank| transports.connections.get(&rank)) {
            all.insert(
                ranks.of(processes, member),
                Wiring { channels: membership.channels, connections: connections.clone() },
            );
        }
    }
    all
}

/// Their indices, in order.
fn comms_of_run(processes: &[LoggedProcess], chosen: &[usize], comms: &LoggedComms) -> Vec<usize> {
    let members = comms::members(processes, chosen.iter().copied());
    Vec::from_iter(BTreeSet::from_iter(members.map(|member| comms.by_member[&member])))
}

fn comm_info(processes: &[LoggedProcess], comm: &LoggedComm, transports: &Transports, ranks: &LogRanks) -> CommInfo {
    let memberships = comm.members.iter().map(|member| member.of(processes));
    let mut used = transports.certain.clone();
    let algorithms = memberships.clone().flat_map(|membership| &membership.collectives).filter_map(|call| call.choice);
    // NCCL sets NVLS up before it knows whether it will choose it, so its choices count if the log has them.
    let chose_nvls = algorithms.map(|choice| choice.algorithm().starts_with("NVLS")).max();
    let has_connections = !used.is_empty();
    if chose_nvls.unwrap_or_else(|| memberships.clone().any(|membership| membership.has_nvls)) {
        used.insert("NVLS");
    }
    let has_init = memberships.clone().any(|membership| membership.init.is_some());
    let is_known = (has_connections || (has_init && !used.is_empty())) && transports.possible.is_subset(&used);
    let nvlink_gbps = memberships.clone().filter_map(|membership| membership.nvlink_gbps).reduce(f64::max);
    // All members have the same number, unless a line is torn.
    let mut channels = Vec::from_iter(memberships.filter_map(|membership| membership.channels));
    channels.sort_unstable();
    CommInfo {
        name: comm.name.clone(),
        size: Some(comm.size),
        members: comm.members.iter().map(|&member| ranks.of(processes, member)).collect(),
        library: comm.members.iter().find_map(|member| processes[member.process].library.clone()),
        channels: channels.get(channels.len().saturating_sub(1) / 2).copied(),
        transports: is_known.then(|| used.into_iter().collect()),
        nvlink_gbps,
        wiring: wiring(processes, comm, transports, ranks),
        ..CommInfo::default()
    }
}

fn transports_warning(comms: &[&LoggedComm], transports: &[&Transports]) -> Option<String> {
    let unsure =
        comms.iter().zip(transports).filter(|(_, transports)| !transports.possible.is_subset(&transports.certain));
    let used = unsure.clone().flat_map(|(_, transports)| transports.possible.union(&transports.certain));
    let used = some_of(BTreeSet::from_iter(used));
    let names = some_of(unsure.map(|(comm, _)| &comm.name));
    (!names.is_empty()).then(|| {
        format!(
            "the log doesn't say whose connections some are, so the transports of {names} are unknown. They are among \
             {used}. Add COLL to NCCL_DEBUG_SUBSYS"
        )
    })
}

fn nccl_warned(processes: &[LoggedProcess], chosen: &[usize], ranks: &LogRanks) -> Vec<String> {
    let mut warners = Vec::new();
    for &index in chosen.iter().filter(|&&index| !processes[index].warnings.is_empty()) {
        let LoggedProcess { host, pid, warnings, .. } = &processes[index];
        let name = match ranks.of_process(processes, index).filter(|_| !ranks.are_guessed) {
            Some(rank) => format!("rank {rank} ({host}, pid {pid})"),
            None => format!("pid {pid} on {host}"),
        };
        warners.push(Warner { name, host, warnings });
    }
    nccl_warnings::sentences(&warners)
}

/// About the communicators whose making the log doesn't show in full.
fn setup_warnings(
    processes: &[LoggedProcess],
    comms: &[&LoggedComm],
    ranks: &LogRanks,
    damage: &Damage,
) -> Vec<String> {
    let mut unfinished = Vec::new();
    for comm in comms {
        let making = comm.members.iter().filter(|member| member.of(processes).is_being_made());
        let making = BTreeSet::from_iter(making.map(|&member| ranks.of(processes, member)));
        // One rank's end shows that all came, and damage explains the rest.
        let is_explained = !damage.is_none() && making.len() < comm.members.len();
        if !making.is_empty() && !is_explained {
            unfinished.push(format!(
                "rank {} began to make communicator {}, and the log has no end of that: it failed or hung, or lines are missing",
                rank_list(making),
                comm.name
            ));
        }
    }
    let mut warnings = bounded(unfinished, MOST_OF_A_KIND);
    // Any input is checked for the ranks that a communicator with operations lacks.
    let idle = comms
        .iter()
        .filter(|comm| !comm.is_inferred && comm.members.iter().all(|member| member.of(processes).call_count() == 0));
    if let Some(comm) = idle.filter(|comm| comm.members.len() < comm.size as usize).max_by_key(|comm| comm.size) {
        warnings.push(format!(
            "the log has only {} of the {} ranks of communicator {}, so its hosts and transports are those of these",
            comm.members.len(),
            comm.size,
            comm.name
        ));
    }
    if ranks.are_guessed {
        warnings.push(
            "the log doesn't give every process's rank in the job, so ranks are numbered by host and GPU. If the processes \
             are of several jobs, report on each job's files alone"
                .to_owned(),
        );
    }
    warnings
}

fn inferred_warning(comms: &[&LoggedComm]) -> Option<String> {
    comms.iter().any(|comm| comm.is_inferred).then(|| {
        "the log lacks the ids of some communicators, so they are named by a process and an address. Ranks are taken to \
         share one only if their number is its size. NCCL prints the ids from 2.17, with INIT in NCCL_DEBUG_SUBSYS"
            .to_owned()
    })
}

fn left_out_warnings(processes: &[LoggedProcess], chosen: &[usize]) -> Vec<String> {
    let processes = chosen.iter().map(|&index| &processes[index]);
    let mut warnings = Vec::new();
    if let count @ 1.. = processes.clone().map(|process| process.one_sided_calls).sum() {
        warnings.push(format!("the report leaves out {}, such as PutSignal", count_of(count, "one-sided call")));
    }
    if let count @ 1.. = processes.map(|process| process.homeless_choices).sum() {
        warnings.push(format!(
            "the log has no communicator for {} of an algorithm. Add INIT and COLL to NCCL_DEBUG_SUBSYS",
            count_of(count, "choice")
        ));
    }
    warnings
}

fn notes(contents: &LogContents, tests: usize) -> Vec<String> {
    let mut notes = Vec::new();
    if tests > 1 {
        notes.push(format!(
            "The input has {tests} runs of nccl-tests, and each is a communicator. --table communicators lists them with \
             their hosts."
        ));
    }
    notes.push(if tests > 0 {
        format!("{} It has no timestamps, so a timeline is empty.", results::NOTE)
    } else if contents.lists().any(|list| !list.calls.is_empty()) {
        "NCCL's log has no times, so it gives no latency, bandwidth, straggler or hang, and a timeline is empty. \
         `cclscope run` records those."
            .to_owned()
    } else {
        "NCCL's log has no times, so a timeline is empty. It has calls and algorithms only with NCCL_DEBUG=INFO and \
         NCCL_DEBUG_SUBSYS=INIT,COLL,TUNING."
            .to_owned()
    });
    notes
}

fn bounded(mut warnings: Vec<String>, most: usize) -> Vec<String> {
    if warnings.len() > most {
        let others = warnings.split_off(most).len();
        warnings.push(format!("there are {others} more warnings like the last"));
    }
    warnings
}
