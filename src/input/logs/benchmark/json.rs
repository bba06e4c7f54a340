//! The JSON of nccl-tests' `-J`, and that of rccl-tests' `-Z json`. The first has the whole environment, which is never read.

use super::{Benchmark, Measurement, TestedDevice, datatype_number, library};
use crate::input::text;
use crate::input::words::whole;
use anyhow::{Context, Result};
use memchr::memmem;
use serde_json::Value;

/// nccl-tests ends each row with this key.
const LAST_KEY_OF_ROW: &str = "\"experiment_name\"";
/// More devices in one process are damage.
const MOST_DEVICES_PER_PROCESS: u64 = 256;

/// Whether a file of this format that starts so is JSON. A log may start with a bracket or a brace too.
pub fn may_be_json(start: &[u8]) -> bool {
    let mut marks = start.iter().filter(|byte| !byte.is_ascii_whitespace()).skip_while(|&&byte| byte == b'[');
    marks.next() == Some(&b'{')
        && (has(start, "\"algBw\"") || has(start, "\"minimum_bytes\"") || has(start, "\"start_time\""))
}

pub fn is_json(head: &[u8]) -> bool {
    let is_of_nccl_tests = has(head, "\"minimum_bytes\"") && has(head, "\"nccl_version\"");
    let is_of_rccl_tests = has(head, "\"algBw\"") && has(head, "\"inPlace\"");
    may_be_json(head) && (is_of_nccl_tests || is_of_rccl_tests)
}

fn has(bytes: &[u8], text: &str) -> bool {
    memmem::find(bytes, text.as_bytes()).is_some()
}

pub fn from_json(bytes: &[u8]) -> Result<Vec<Benchmark>> {
    let text = text::finite(&text::as_str(bytes));
    let mut values = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
    let mut benchmarks = Vec::new();
    let mut records = Vec::new();
    let mut is_cut = false;
    loop {
        let start = values.byte_offset();
        let value = match values.next() {
            None => break,
            Some(Err(error)) if error.is_eof() => {
                is_cut = true;
                let Some(value) = whole_rows(&text[start..]) else { break };
                value
            }
            Some(value) => value?,
        };
        match value {
            Value::Array(list) => records.extend(list),
            run if run.get("config").is_some() => benchmarks.push(of_nccl_tests(&run)),
            record => records.push(record),
        }
        if is_cut {
            break;
        }
    }
    let runs = records.chunk_by(|a, b| a["name"] == b["name"] && stated_ranks(a) == stated_ranks(b));
    benchmarks.extend(runs.map(|records| Benchmark { is_finished: !is_cut, ..of_rccl_tests(records) }));
    (!benchmarks.is_empty()).then_some(benchmarks).context("it is cut short before its first result")
}

/// A run that died leaves its JSON open. This closes it after the last whole row.
fn whole_rows(json: &str) -> Option<Value> {
    let row_ends = json.rmatch_indices(LAST_KEY_OF_ROW).filter_map(|(at, _)| Some(at + json[at..].find('}')?));
    let of_nccl_tests = row_ends.map(|end| format!("{}]}}", &json[..=end])).next();
    let closed = of_nccl_tests.or_else(|| Some(format!("{}]", &json[..=json.rfind('}')?])))?;
    serde_json::from_str(&closed).ok()
}

fn small(value: &Value) -> Option<u32> {
    whole(value)?.try_into().ok()
}

fn figure(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|figure| figure.is_finite() && *figure >= 0.0)
}

fn of_nccl_tests(run: &Value) -> Benchmark {
    let results = run["results"].as_array().map_or(&[][..], Vec::as_slice);
    let rows = Vec::from_iter(results.iter().filter_map(row_of_nccl_tests));
    Benchmark {
        program: run["args"][0].as_str().and_then(|path| path.rsplit('/').next()).map(str::to_owned),
        library: small(&run["nccl_version"]).map(library),
        devices: devices(&run["config"]),
        damaged_rows: (results.len() - rows.len()) as u64,
        rows,
        has_failed: whole(&run["out_of_bounds"]["count"]).is_some_and(|count| count > 0),
        is_finished: run.get("out_of_bounds").is_some(),
        is_json: true,
        ..Benchmark::default()
    }
}

/// The list has only the first device of each process, whose others follow that one.
fn devices(config: &Value) -> Vec<TestedDevice> {
    let listed = config["devices"].as_array().map_or(&[][..], Vec::as_slice);
    let per_process = whole(&config["nthreads"]).unwrap_or(1).saturating_mul(whole(&config["ngpus"]).unwrap_or(1));
    let lists_all =
        matches!(listed, [first, second, ..] if whole(&first["rank"]) == Some(0) && whole(&second["rank"]) == Some(1));
    let per_entry = if lists_all { 1 } else { per_process.min(MOST_DEVICES_PER_PROCESS) as u32 };
    let mut devices = Vec::new();
    for first in listed.iter().filter_map(device) {
        let others = (1..per_entry).map(|place| TestedDevice {
            number: first.number.saturating_add(place),
            bus: None,
            ..first.clone()
        });
        devices.push(first.clone());
        devices.extend(others);
    }
    devices
}

fn device(fields: &Value) -> Option<TestedDevice> {
    Some(TestedDevice {
        host: fields["hostname"].as_str()?.to_owned(),
        pid: small(&fields["pid"]),
        group: small(&fields["group"]).unwrap_or(0),
        number: small(&fields["device"])?,
        bus: fields["device_hex"].as_str().map(str::to_owned),
        model: fields["device_info"].as_str().map(str::to_owned),
    })
}

fn row_of_nccl_tests(row: &Value) -> Option<Measurement> {
    let placements = [&row["out_of_place"], &row["in_place"]];
    let figures = placements.into_iter().find(|placement| placement.is_object())?;
    Some(Measurement {
        bytes: whole(&row["size"])?,
        elements: whole(&row["count"]),
        datatype: row["type"].as_str().and_then(datatype_number),
        micros: figure(&figures["time"]),
        algbw: figure(&figures["alg_bw"])?,
        busbw: figure(&figures["bus_bw"])?,
        has_wrong_values: placements.iter().any(|placement| whole(&placement["nwrong"]).is_some_and(|wrong| wrong > 0)),
        ..Measurement::default()
    })
}

fn stated_ranks(record: &Value) -> Option<u32> {
    small(&record["ranks"]).or(small(&record["gpus"]))
}

/// There is a record for each size and placement.
fn of_rccl_tests(records: &[Value]) -> Benchmark {
    let is_in_place = |record: &Value| whole(&record["inPlace"]) == Some(1);
    let wants_in_place = records.iter().all(is_in_place);
    let wanted = records.iter().filter(|record| is_in_place(record) == wants_in_place);
    let rows = Vec::from_iter(wanted.clone().filter_map(row_of_rccl_tests));
    Benchmark {
        program: records[0]["name"].as_str().map(str::to_owned),
        stated_ranks: stated_ranks(&records[0]),
        damaged_rows: (wanted.count() - rows.len()) as u64,
        rows,
        has_failed: records.iter().any(has_wrong_values),
        is_json: true,
        ..Benchmark::default()
    }
}

fn has_wrong_values(record: &Value) -> bool {
    whole(&record["wrong"]).is_some_and(|wrong| wrong > 0)
}

fn row_of_rccl_tests(record: &Value) -> Option<Measurement> {
    Some(Measurement {
        bytes: whole(&record["size"])?,
        datatype: record["type"].as_str().and_then(datatype_number),
        micros: figure(&record["time"]),
        algbw: figure(&record["algBw"])?,
        busbw: figure(&record["busBw"])?,
        has_wrong_values: has_wrong_values(record),
        ..Measurement::default()
    })
}
