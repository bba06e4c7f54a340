//! An op profile of tt-metal: one file with a row for each operation on each device. It has fewer columns than a real one.

use crate::job::{Collective, Job, Operation};
use anyhow::Result;
use std::io::Write;
use std::path::Path;

const COLUMNS: &str =
    "OP CODE,OP TYPE,DEVICE ID,ATTRIBUTES,HOST DURATION [ns],OP TO OP LATENCY [ns],DEVICE KERNEL DURATION [ns]";
const GAP_NANOS: i64 = 700;

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    let mut out = super::create(&folder.join("ops_perf_results.csv"))?;
    writeln!(out, "{COLUMNS},{},{}", tensor_columns("INPUT_0"), tensor_columns("OUTPUT_0"))?;
    for device in 0..job.shape.ranks {
        for operation in job.operations(device) {
            let tensors = format!("{},{}", tensor(operation.input_elements()), tensor(operation.output_elements()));
            let compute = operation.start - operation.compute_start - GAP_NANOS;
            writeln!(out, "MatmulDeviceOperation,tt_dnn_device,{device},{{}},31000,{GAP_NANOS},{compute},{tensors}")?;
            let name = match operation.collective {
                Collective::AllReduce => "AllReduceAsyncDeviceOperation",
                Collective::AllGather => "AllGatherAsyncDeviceOperation",
                Collective::ReduceScatter => "ReduceScatterMinimalAsyncDeviceOperation",
            };
            let attributes = attributes(&operation);
            let nanos = operation.end - operation.start - GAP_NANOS;
            writeln!(out, "{name},tt_dnn_device,{device},{attributes},146000,{GAP_NANOS},{nanos},{tensors}")?;
        }
    }
    Ok(out.flush()?)
}

fn attributes(operation: &Operation) -> String {
    let group = operation.group;
    format!(
        "{{'cluster_axis': '{}'; 'dim': '3'; 'num_links': '2'; 'ring_size': '{}'; 'topology': 'Topology::Linear'}}",
        group.slot, group.size
    )
}

fn tensor_columns(tensor: &str) -> String {
    let columns = ["W_PAD[LOGICAL]", "Z_PAD[LOGICAL]", "Y_PAD[LOGICAL]", "X_PAD[LOGICAL]", "LAYOUT", "DATATYPE"];
    columns.map(|column| format!("{tensor}_{column}")).join(",")
}

fn tensor(elements: u64) -> String {
    format!("1[1],1[1],1[1],{elements}[{elements}],TILE,BFLOAT16")
}
