//! Writes a simulated job in each format, as the real tool would.

pub mod capture;
mod flight_recorder;
mod inspector;
mod jax;
pub mod kernels;
pub mod logs;
mod nccl_tests;
mod ndtimeline;
pub mod npkit;
pub mod nsight;
pub mod probes;
mod protobuf;
mod pytorch;
mod rocprof;
mod tt_metal;

use crate::job::Job;
use anyhow::{Context, Result};
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

#[derive(Clone, Copy)]
pub struct Format {
    pub name: &'static str,
    pub write: fn(&Job, folder: &Path) -> Result<()>,
}

pub const CAPTURE: Format = Format { name: "capture", write: capture::write };
pub const HUNG_CAPTURE: Format = Format { name: "hung-capture", write: capture::write_with_faults };
pub const PROBES: Format = Format { name: "probes", write: probes::write };
pub const PYTORCH: Format = Format { name: "pytorch", write: pytorch::write };
pub const BUSY_PYTORCH: Format = Format { name: "busy-pytorch", write: pytorch::write_with_many_operators };
pub const NSIGHT: Format = Format { name: "nsight", write: nsight::write };
pub const ROCPD: Format = Format { name: "rocpd", write: rocprof::write_database };
pub const ROCPROF_CSV: Format = Format { name: "rocprof-csv", write: rocprof::write_csv };
pub const ROCPROF_JSON: Format = Format { name: "rocprof-json", write: rocprof::write_json };
pub const XPLANE: Format = Format { name: "xplane", write: jax::write_xplane };
pub const JAX_JSON: Format = Format { name: "jax-json", write: jax::write_json };
pub const NDTIMELINE: Format = Format { name: "ndtimeline", write: ndtimeline::write };
pub const NPKIT: Format = Format { name: "npkit", write: npkit::write };
pub const FLIGHT_RECORDER: Format = Format { name: "flight-recorder", write: flight_recorder::write };
pub const INSPECTOR: Format = Format { name: "inspector", write: inspector::write };
pub const LOGS: Format = Format { name: "logs", write: logs::write };
pub const NCCL_TESTS: Format = Format { name: "nccl-tests", write: nccl_tests::write };
pub const TT_METAL: Format = Format { name: "tt-metal", write: tt_metal::write };

fn create(path: &Path) -> Result<BufWriter<File>> {
    Ok(BufWriter::new(File::create(path).with_context(|| format!("can't make {}", path.display()))?))
}
