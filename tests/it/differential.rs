//! Runs the random NCCL jobs of tests/programs/random_job.cc with and without cclscope. A job must not be able to tell
//! the two runs apart, and the capture must hold its calls.

use crate::harness::{Backend, CCLSCOPE, Job, Ran, by_hand, cclscope, nccl_program, program, run, succeed};
use crate::made_up::MadeUp;
use crate::timeline::Timeline;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// A step of a job takes a second or two at most, so one that takes this long hangs, even on a busy machine.
const PATIENCE_SECONDS: u32 = 60;
/// The same where hangs are expected, and each costs this long.
const SHORT_PATIENCE_SECONDS: u32 = 15;
/// A job that succeeds draws its exit status from these.
const HEALTHY_STATUSES: [i32; 2] = [0, 42];

/// One seed on one library.
#[derive(Clone, Default)]
struct Trial {
    seed: u64,
    /// None is the packaged NCCL.
    library: Option<PathBuf>,
    /// A library that is preloaded in front of it in both runs.
    shim: Option<PathBuf>,
    forces_channel_events: bool,
}

/// What cclscope is told for one trial.
struct Recording {
    variables: Vec<(&'static str, String)>,
    /// The pauses before `cclscope stop`, `cclscope start`, `cclscope stop` and so on.
    orders: Vec<Duration>,
}

impl Recording {
    fn draw(trial: &Trial) -> Recording {
        let mut random = MadeUp::new(1, 1, trial.seed);
        let mut variables = Vec::new();
        // The others keep the default, a first window that outlasts the job.
        if random.below(4) > 0 {
            let period = 40 + random.below(400);
            let seconds = |millis: i64| (millis as f64 / 1000.0).to_string();
            variables.push(("CCLSCOPE_FIRST_WINDOW", seconds(random.below(500))));
            variables.push(("CCLSCOPE_WINDOW", seconds(random.below(period))));
            variables.push(("CCLSCOPE_WINDOW_EVERY", seconds(period)));
        }
        if random.below(8) == 0 {
            variables.push(("CCLSCOPE_SAMPLE", "3".to_owned()));
        }
        if trial.forces_channel_events {
            variables.push(("CCLSCOPE_TIMING", "polled,stream,force-plugin".to_owned()));
        }
        let count = if random.below(4) == 0 { 12 } else { 0 };
        let orders = (0..count).map(|_| Duration::from_millis(200 + random.below(400) as u64)).collect();
        // Where channel events aren't refused, asking for them must be harmless too.
        if !trial.forces_channel_events && trial.seed % 5 == 1 {
            variables.push(("CCLSCOPE_TIMING", "stream,plugin".to_owned()));
        }
        Recording { variables, orders }
    }
}

/// A run under cclscope.
struct Recorded {
    job: Job,
    command: Command,
    ran: Ran,
    was_paused: bool,
}

impl Recorded {
    fn describe(&self) -> String {
        let plan = Vec::from_iter(self.ran.stdout.lines().filter(|line| line.starts_with("plan:"))).join("\n");
        format!("{plan}\n{}{:?}", self.ran.stderr, self.command)
    }
}

fn has_failed(ran: &Ran) -> bool {
    !ran.code.is_some_and(|status| HEALTHY_STATUSES.contains(&status)) || lines_by_rank(ran).is_empty()
}

impl Trial {
    fn command(&self, job: &Job, launcher: &[&str]) -> Command {
        let patience = if self.forces_channel_events { SHORT_PATIENCE_SECONDS } else { PATIENCE_SECONDS };
        let mut command = job.command(Backend::Cuda, self.library.as_deref());
        command.env_remove("CCLSCOPE_DIR").env_remove("CCLSCOPE_LIB");
        // NCCL clears 100 MB for each rank of each communicator, which huge pages make quicker.
        command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
        if let Some(shim) = &self.shim {
            command.arg("env").arg(format!("LD_PRELOAD={}", shim.display()));
        }
        command.args(launcher).arg(program("random_job.cc", Backend::Cuda));
        command.args([self.seed.to_string(), patience.to_string()]);
        command
    }

    /// Runs the job by itself, which must succeed.
    fn run_alone(&self) -> Result<Ran, String> {
        let job = Job::new();
        let mut command = self.command(&job, &[]);
        let ran = run(&mut command);
        if has_failed(&ran) {
            return Err(format!("the job fails without cclscope:\n{}{command:?}", ran.stderr));
        }
        Ok(ran)
    }

    fn run_recorded(&self) -> Recorded {
        let job = Job::new();
        let recording = Recording::draw(self);
        let mut command = self.command(&job, &[CCLSCOPE, "run", "-o", "capture", "--"]);
        command.envs(recording.variables);
        let ran = run_with_orders(&job, &mut command, &recording.orders);
        Recorded { job, command, ran, was_paused: !recording.orders.is_empty() }
    }

    /// An error says how the run with cclscope differs from the one without, or what its capture lacks.
    fn check(&self) -> Result<(), String> {
        let alone = self.run_alone()?;
        let recorded = self.run_recorded();
        let outcome = compare_runs(&alone, &recorded.ran).and_then(|()| check_capture(&recorded));
        outcome.map_err(|difference| format!("{difference}\n{}", recorded.describe()))
    }

    /// Whether the job fails with cclscope and succeeds without.
    fn is_harmed(&self) -> bool {
        let recorded = self.run_recorded();
        if !has_failed(&recorded.ran) {
            return false;
        }
        self.run_alone().unwrap_or_else(|failure| panic!("{}: {failure}", self.label()));
        // A fault of the library behind the shim is not the shim's.
        if self.shim.is_some() && has_failed(&Trial { shim: None, ..self.clone() }.run_recorded().ran) {
            return false;
        }
        println!("{}: caught\n{}", self.label(), recorded.describe());
        true
    }

    fn label(&self) -> String {
        let library = self.library.as_deref().unwrap_or(Path::new("the packaged NCCL")).display();
        format!("seed {} on {library}{}", self.seed, if self.shim.is_some() { " with direct all-gathers" } else { "" })
    }
}

fn run_with_orders(job: &Job, command: &mut Command, pauses: &[Duration]) -> Ran {
    std::fs::create_dir(job.capture()).unwrap();
    std::thread::scope(|scope| {
        let running = scope.spawn(|| run(command));
        for (pause, verb) in pauses.iter().zip(["stop", "start"].into_iter().cycle()) {
            if running.is_finished() {
                break;
            }
            std::thread::sleep(*pause);
            succeed(cclscope([verb]).arg(job.capture()));
        }
        running.join().unwrap()
    })
}

/// Each rank's lines, without the rank. The ranks print side by side, but each prints in a fixed order.
fn lines_by_rank(ran: &Ran) -> BTreeMap<u64, Vec<&str>> {
    let mut lines = BTreeMap::<u64, Vec<&str>>::new();
    for (first_word, rest) in ran.stdout.lines().filter_map(|line| line.split_once(' ')) {
        if let Ok(rank) = first_word.parse() {
            lines.entry(rank).or_default().push(rest);
        }
    }
    lines
}

fn compare_runs(alone: &Ran, recorded: &Ran) -> Result<(), String> {
    if alone.code != recorded.code {
        return Err(format!("the exit status is {:?} with cclscope, and {:?} without", recorded.code, alone.code));
    }
    let mut recorded_lines = lines_by_rank(recorded);
    for (rank, without) in lines_by_rank(alone) {
        let with = recorded_lines.remove(&rank).unwrap_or_default();
        if let Some(at) = (0..with.len().max(without.len())).find(|&at| with.get(at) != without.get(at)) {
            return Err(format!(
                "rank {rank} sees {:?} with cclscope, and {:?} without",
                with.get(at),
                without.get(at)
            ));
        }
    }
    Ok(())
}

/// The calls that the library accepted, as "NAME BYTES". A timeline has a process's calls under its lowest rank.
fn accepted_calls(ran: &Ran) -> BTreeMap<u64, Vec<&str>> {
    let before = ran.stdout.split(" in a process").next().unwrap();
    let ranks_per_process: u64 = before.rsplit(' ').next().unwrap().parse().unwrap();
    let mut calls = BTreeMap::<u64, Vec<&str>>::new();
    for line in ran.stdout.lines() {
        if let Some((_, call)) = line.strip_suffix(" = 0").and_then(|line| line.split_once(" call ")) {
            let rank: u64 = line.split(' ').next().unwrap().parse().unwrap();
            calls.entry(rank - rank % ranks_per_process).or_default().push(call);
        }
    }
    calls
}

/// The same from a capture. Other slices of the category, such as a group's end, have no bytes.
fn recorded_calls(timeline: &Timeline, rank: u64) -> Vec<String> {
    let mut calls = Vec::new();
    for slice in timeline.of_rank(rank, "call") {
        if slice.args["bytes"].is_u64() && !slice.name.ends_with("(refused)") {
            calls.push(format!("{} {}", slice.name, slice.number("bytes")));
        }
    }
    calls
}

/// A capture has each process's calls in order: all of them, unless the recording was paused.
fn check_capture(Recorded { job, ran, was_paused, .. }: &Recorded) -> Result<(), String> {
    for mut reader in [job.trace_command(), cclscope([Path::new("report"), &job.capture()])] {
        let ran = run(&mut reader);
        if ran.code != Some(0) {
            return Err(format!("the capture doesn't open: {}", ran.stderr));
        }
    }
    let timeline = Timeline::read(&job.path("trace.json"));
    for (rank, made) in accepted_calls(ran) {
        let recorded = recorded_calls(&timeline, rank);
        let mut unmatched = made.iter();
        let is_part = recorded.iter().all(|call| unmatched.any(|made| made == call));
        if !is_part || (!was_paused && recorded.len() != made.len()) {
            return Err(format!("rank {rank} made the calls {made:?}, but the capture has {recorded:?}"));
        }
    }
    Ok(())
}

/// Goes on after a failure, so that one run shows them all.
fn assert_harmless(trials: impl Iterator<Item = Trial>) {
    let mut failed = Vec::new();
    for trial in trials {
        match trial.check() {
            Ok(()) => println!("{}: equal", trial.label()),
            Err(failure) => {
                println!("{}: FAILED: {failure}", trial.label());
                failed.push(trial.label());
            }
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

/// Those of CCLSCOPE_TEST_SEEDS, a list such as 7,20-29.
fn chosen_seeds(default: &str) -> Vec<u64> {
    let text = std::env::var("CCLSCOPE_TEST_SEEDS").unwrap_or(default.to_owned());
    let mut seeds = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        seeds.extend(first.parse::<u64>().unwrap()..=last.parse().unwrap());
    }
    seeds
}

fn libraries(variable: &str) -> Vec<PathBuf> {
    std::env::split_paths(&by_hand(variable)).collect()
}

#[test]
fn random_jobs_on_the_packaged_library_are_not_changed() {
    assert_harmless(chosen_seeds("1-4").into_iter().map(|seed| Trial { seed, ..Trial::default() }));
}

/// A seed's library depends on the seed alone, so that a failing seed can be run again by itself.
#[test]
#[ignore = "needs CCLSCOPE_TEST_DIFFERENTIAL"]
fn random_jobs_on_libraries_built_by_hand_are_not_changed() {
    let libraries = libraries("CCLSCOPE_TEST_DIFFERENTIAL");
    let trial = |seed: u64| Trial {
        seed,
        library: Some(libraries[seed as usize % libraries.len()].clone()),
        ..Trial::default()
    };
    assert_harmless(chosen_seeds("1-200").into_iter().map(trial));
}

/// Tests the test: on each of these libraries, channel events are known to fail, hang or crash a healthy job. With
/// `as-rccl=` before its path, a library's all-gathers are made as RCCL makes them.
#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_FAULTY"]
fn random_jobs_reveal_the_harm_that_forced_channel_events_do() {
    let shim = nccl_program("direct_all_gather.cc", &["-shared", "-Xcompiler", "-fPIC"]);
    let mut unharmed = Vec::new();
    for entry in libraries("CCLSCOPE_TEST_NCCL_FAULTY") {
        let imitating_rccl = entry.to_str().and_then(|entry| entry.strip_prefix("as-rccl="));
        let trial = |seed| Trial {
            seed,
            library: Some(imitating_rccl.map_or(entry.clone(), PathBuf::from)),
            shim: imitating_rccl.map(|_| shim.clone()),
            forces_channel_events: true,
        };
        if !chosen_seeds("1-200").into_iter().map(trial).any(|trial| trial.is_harmed()) {
            unharmed.push(entry);
        }
    }
    assert!(unharmed.is_empty(), "no seed shows a fault on {unharmed:?}");
}
