//! `cclscope watch` and its metrics give the report's findings and verdict, over the recent steps.

use crate::bounds::{Training, USUAL};
use crate::harness::{Job, cclscope, succeed};
use crate::made_up::MS;
use crate::report::assert_near;
use std::collections::BTreeMap;

struct Look {
    screen: String,
    /// Each series with its labels.
    metrics: BTreeMap<String, f64>,
}

fn look(job: &Job, options: &[&str]) -> Look {
    let file = job.path("job.prom");
    let screen =
        succeed(cclscope(["watch", "--once", "--prometheus"]).args([&file, &job.capture()]).args(options)).stdout;
    let mut metrics = BTreeMap::new();
    for line in std::fs::read_to_string(file).unwrap().lines().filter(|line| !line.starts_with('#')) {
        let (series, value) = line.strip_prefix("cclscope_").unwrap().rsplit_once(' ').unwrap();
        assert_eq!(metrics.insert(series.to_owned(), value.parse().unwrap()), None, "{line}");
    }
    Look { screen, metrics }
}

impl Look {
    #[track_caller]
    fn assert_verdict(&self, verdict: &str) {
        assert!(self.screen.contains(&format!("Verdict: {verdict}")), "{}", self.screen);
        for each in ["findings", "healthy", "unknown"] {
            assert_eq!(self.metrics[&format!("verdict{{verdict=\"{each}\"}}")], f64::from(each == verdict));
        }
    }

    fn gains(&self) -> Vec<(&String, &f64)> {
        self.metrics.iter().filter(|(series, _)| series.starts_with("finding_gain_ratio")).collect()
    }
}

#[test]
fn it_gives_the_reports_finding_with_its_gain() {
    let job =
        Training { steps: 20, compute: 100 * MS, delay: |_, rank| i64::from(rank == 2) * 100 * MS, ..USUAL }.capture();
    let finding = &job.report()["findings"][0];
    let seen = look(&job, &[]);
    seen.assert_verdict("findings");
    assert!(["text", "evidence", "advice"].iter().all(|key| seen.screen.contains(finding[key].as_str().unwrap())));
    let [(series, gain)] = seen.gains()[..] else { panic!("{:?}", seen.metrics) };
    assert!(series.contains("kind=\"straggler\"") && series.contains("ranks=\"2\""), "{series}");
    assert_near(finding["gain_pct"].clone(), 100.0 * gain, 1e-9);
    assert_near(seen.metrics["step_seconds"], 0.2, 0.002);
    assert_near(seen.metrics["ideal_step_seconds"], 0.1, 0.003);
}

#[test]
fn a_fault_that_is_over_leaves_the_window() {
    let delay = |step, rank| i64::from(step < 100 && rank == 1) * 500 * MS;
    let job = Training { compute: 1000 * MS, delay, ..USUAL }.capture();
    job.report().assert_finds(&[("straggler", &[1])]);
    let seen = look(&job, &[]);
    seen.assert_verdict("healthy");
    assert!(seen.gains().is_empty());
    assert_near(seen.metrics["steps"], 60.0, 3.0);
}

#[test]
fn the_default_window_grows_until_it_has_enough_steps_and_a_given_one_says_what_it_lacks() {
    let job = Training { steps: 100, compute: 50_000 * MS, ..USUAL }.capture();
    let grown = look(&job, &[]);
    grown.assert_verdict("healthy");
    assert!(grown.screen.contains("in their last 960 s"), "{}", grown.screen);
    let given = look(&job, &["--window=60"]);
    given.assert_verdict("unknown");
    assert!(given.screen.contains("Not checked (slowness)") && given.metrics["unjudged{check=\"slowness\"}"] >= 1.0);
}
