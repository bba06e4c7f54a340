//! The operators that launched the compute kernels, and how fast those ran.

use super::table::{Sample, Table, micros, rounded, row};
use crate::model::activity::{Launcher, Launches, Pass};
use crate::model::job::Job;
use crate::model::work::{self, Family, Work};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Those that took the most time first.
fn sorted<K>(groups: BTreeMap<K, Vec<&Launches>>) -> Vec<(K, Sample, Vec<&Launches>)> {
    let sample = |all: &[&Launches]| all.iter().flat_map(|launches| &launches.nanos).copied().collect::<Sample>();
    let mut rows: Vec<_> = groups.into_iter().map(|(key, all)| (key, sample(&all), all)).collect();
    rows.sort_by_cached_key(|row| Reverse(row.1.sum()));
    rows
}

fn grouped<'a, K: Ord>(
    all: &'a BTreeMap<Launcher, Launches>,
    key: impl Fn(&'a Launcher) -> Option<K>,
) -> Vec<(K, Sample, Vec<&'a Launches>)> {
    let mut groups: BTreeMap<K, Vec<&Launches>> = BTreeMap::new();
    all.iter().for_each(|(launcher, launches)| {
        key(launcher).into_iter().for_each(|key| groups.entry(key).or_default().push(launches))
    });
    sorted(groups)
}

pub fn launchers(job: &Job) -> [Table; 2] {
    let by_name = grouped(&job.launchers, |launcher| Some(&launcher.name));
    let whole: f64 = by_name.iter().map(|row| row.1.sum() as f64).sum();
    let mut summary = Table::new(
        "launchers",
        "Kernels by the operator that launched them",
        "operator calls total_us mean_us percent",
    );
    for (name, times, _) in by_name {
        row!(
            summary,
            name,
            times.count(),
            micros(times.sum()),
            micros(times.mean()),
            rounded(100.0 * times.sum() as f64 / whole)
        );
    }
    let columns = "operator input_dims input_types calls total_us min_us mean_us p50_us max_us percent kernels";
    let mut inputs = Table::new("launcher_inputs", "The same by the operator's inputs", columns);
    for ((name, dims, types), times, all) in grouped(&job.launchers, |launcher| {
        Some((&launcher.name, &launcher.dims, &launcher.types)).filter(|_| !launcher.dims.is_empty())
    }) {
        let kernels: std::collections::BTreeSet<&str> =
            all.iter().flat_map(|launches| &launches.kernels).map(|name| &**name).collect();
        let ([min, p50, max], share) = (
            [0, 50, 100].map(|percent| micros(times.percentile(percent))),
            rounded(100.0 * times.sum() as f64 / whole),
        );
        row!(
            inputs,
            name,
            format!("{dims:?}"),
            types.join(", "),
            times.count(),
            micros(times.sum()),
            min,
            micros(times.mean()),
            p50,
            max,
            share,
            Vec::from_iter(kernels).join("; ")
        );
    }
    [summary, inputs]
}

pub fn sheets(job: &Job) -> [Table; 3] {
    let sheets = [("gemm", "Matrix products"), ("attention", "Attention"), ("elementwise", "Elementwise operators")];
    let columns = "operator pass shape dtype calls total_us min_us mean_us p50_us max_us flops bytes flops_per_byte tflops tbps assumed";
    let mut tables = sheets.map(|(key, title)| Table::new(key, title, columns));
    let key = |launcher: &'_ Launcher| {
        let sheet = match work::family(&launcher.name)? {
            Family::Product(_) | Family::Linear => 0,
            Family::Attention(_) | Family::FusedAttention => 1,
            Family::Elementwise(_) => 2,
        };
        let Work { shape, datatype, flops, bytes, assumed } = launcher.work()?;
        Some((
            sheet,
            launcher.name.clone(),
            launcher.pass,
            shape,
            datatype,
            flops as u64,
            bytes.map(|bytes| bytes as u64),
            assumed,
        ))
    };
    for ((sheet, name, pass, shape, datatype, flops, bytes, assumed), times, _) in grouped(&job.operators, key) {
        let pass = match pass {
            Pass::Forward => "forward",
            Pass::Backward | Pass::OneGradient => "backward",
            Pass::InputGradient => "input gradient",
            Pass::WeightGradient => "weight gradient",
        };
        let [min, p50, max] = [0, 50, 100].map(|percent| micros(times.percentile(percent)));
        let rate = |amount: Option<u64>| {
            rounded(amount.map(|amount| amount as f64 * times.count() as f64 / times.sum() as f64 / 1e3))
        };
        let intensity = rounded(bytes.map(|bytes| flops as f64 / bytes as f64));
        row!(
            tables[sheet],
            name,
            pass,
            shape,
            datatype,
            times.count(),
            micros(times.sum()),
            min,
            micros(times.mean()),
            p50,
            max,
            flops,
            bytes,
            intensity,
            rate(Some(flops)),
            rate(bytes),
            assumed
        );
    }
    tables
}

pub fn note(job: &Job) -> Option<String> {
    let is_timed_on_host = job.operators.values().any(|launches| launches.kernels.is_empty());
    let text = if job.operators.keys().all(|launcher| launcher.dims.is_empty()) {
        "The traces have no shapes, so operators have no FLOPs or bytes. To get them, give torch.profiler record_shapes=True."
    } else if is_timed_on_host {
        "A trace has no kernels, so its operators have their times on the CPU."
    } else {
        return None;
    };
    (!job.operators.is_empty()).then(|| text.to_owned())
}
