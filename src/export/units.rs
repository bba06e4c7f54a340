//! Numbers for people.

use crate::analysis::diagnosis::Workload;
use crate::model::Nanos;

pub fn time(nanos: Nanos) -> String {
    match nanos as f64 {
        nanos @ ..1e6 => format!("{:.1} us", nanos / 1e3),
        nanos @ ..1e9 => format!("{:.1} ms", nanos / 1e6),
        nanos => format!("{:.2} s", nanos / 1e9),
    }
}

/// Of a share from 0 to 1. A small one keeps a decimal.
pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from((0.0005..0.0995).contains(&share)), 100.0 * share)
}

/// Of a bandwidth in GB/s.
pub fn rate(gbps: f64) -> String {
    match gbps {
        ..1e-3 => "under 1 MB/s".to_owned(),
        ..1.0 => format!("{} MB/s", decimal(1e3 * gbps)),
        _ => format!("{} GB/s", decimal(gbps)),
    }
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string().replace(".00 ", " ")
}

/// Such as `all_reduce of 4 MiB`.
pub fn workload(workload: Workload) -> String {
    match workload.bytes {
        Some(bytes) => format!("{} of {}", workload.name, size(bytes)),
        None => workload.name.to_owned(),
    }
}

/// With three significant digits, and at least one after the point.
pub fn decimal(value: f64) -> String {
    if value == 0.0 || value.abs() >= 100.0 {
        return format!("{value:.1}");
    }
    let after_point = 2.0 - value.abs().log10().floor();
    format!("{value:.*}", after_point as usize)
}
