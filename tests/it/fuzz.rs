//! Every reader, on inputs that are changed at random. `CCLSCOPE_TEST_FUZZ=FIRST-LAST` chooses other seeds.

use crate::harness::{CCLSCOPE, Job, repository, run};
use crate::made_up::{MS, MadeUp, three_dimensions};
use cclscope_capture::Header;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;

const NUMBERS: [&str; 14] = [
    "0",
    "1",
    "-1",
    "3",
    "255",
    "65536",
    "4294967295",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "1e308",
    "0.0000001",
    "null",
];

struct Random(MadeUp);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0.below(limit as i64) as usize
    }

    /// Text mostly stays well formed, so that its values reach the analyses.
    fn change(&mut self, bytes: &mut Vec<u8>, is_text: bool) {
        for _ in 0..=self.below(6) {
            let (at, other) = (self.below(bytes.len()), self.below(bytes.len()));
            let (end, piece) =
                ((at + self.below(12)).min(bytes.len()), bytes[other..].iter().take(self.below(60)).copied().collect());
            let digit = |from: usize, is: bool| {
                from + bytes[from..].iter().take_while(|byte| byte.is_ascii_digit() != is).count()
            };
            let (range, new): (_, Vec<u8>) = match self.below(if is_text { 40 } else { 5 }) {
                0 => (at..end, piece),
                1 => (at..at, vec![0xff; self.below(10)]),
                2 => (at..end, vec![[0, 0x7f, 0xff][self.below(3)]; end - at]),
                3 | 4 => (at..(at + 1).min(bytes.len()), vec![self.below(256) as u8]),
                _ => (digit(at, true)..digit(digit(at, true), false), NUMBERS[self.below(NUMBERS.len())].into()),
            };
            bytes.splice(range, new);
        }
    }

    /// With checksums that fit.
    fn capture(&mut self, mut bytes: &[u8]) -> Vec<u8> {
        let (mut out, rarity) = (Vec::new(), 2 + self.below(30));
        while let Some(header) = Header::decode(bytes) {
            let (mut fields, rest) = (bytes[..52].to_vec(), &bytes[Header::SIZE..]);
            let mut payload = rest[..header.payload_size as usize].to_vec();
            bytes = &rest[payload.len()..];
            match self.below(rarity) {
                0 => self.change(&mut payload, header.kind == 1),
                1 if self.below(4) == 0 => fields[20 + self.below(32)] = self.below(256) as u8,
                _ => {}
            }
            fields[8..12].copy_from_slice(&(payload.len() as u32).to_le_bytes());
            fields.extend(crc32fast::hash(&payload).to_le_bytes());
            out.extend([&fields[..], &crc32fast::hash(&fields).to_le_bytes(), &payload].concat());
        }
        out
    }
}

fn files(folder: &Path, prefix: &str) -> Vec<(String, Vec<u8>)> {
    let mut all = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = format!("{prefix}{}", path.file_name().unwrap().display());
        all.extend(if path.is_dir() {
            files(&path, &format!("{name}/"))
        } else {
            vec![(name, fs::read(path).unwrap())]
        });
    }
    all.sort();
    all
}

/// Each command gets the changed files in `capture`, and must end by itself, within a memory cap, with 0 or 1.
fn fuzz(sample: Vec<(String, Vec<u8>)>, commands: &[&str]) {
    let seeds = std::env::var("CCLSCOPE_TEST_FUZZ").unwrap_or("1-60".to_owned());
    let (first, last) = seeds.split_once('-').map(|(a, b)| (a.parse::<u64>().unwrap(), b.parse().unwrap())).unwrap();
    let binary = std::env::var_os("CCLSCOPE_TEST_FUZZ_BINARY").unwrap_or(CCLSCOPE.into());
    let (job, mut read, mut faults) = (Job::new(), 0, std::collections::BTreeMap::new());
    for seed in first..=last {
        let mut random = Random(MadeUp::new(0, 1, seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let chosen = random.below(sample.len());
        for (index, (name, bytes)) in sample.iter().enumerate() {
            let mut bytes = bytes.clone();
            if name.ends_with(".ccls") {
                bytes = random.capture(&bytes);
            } else if index == chosen || random.below(sample.len()) == 0 {
                let is_text = str::from_utf8(&bytes).is_ok();
                random.change(&mut bytes, is_text);
            }
            job.put(name, bytes);
        }
        for command in commands {
            let mut capped = Command::new("timeout");
            capped.args(["60", "prlimit", "--data=1000000000"]).arg(&binary).args(command.split(' '));
            let ran = run(capped.current_dir(job.path("")));
            read += usize::from(ran.code == Some(0));
            if !matches!(ran.code, Some(0 | 1)) {
                let place = ran.stderr.split("panicked at").last().unwrap().lines().take(2).collect::<String>();
                faults.entry(place).or_insert(format!("seed {seed}, {command}: {:?}", ran.code));
            } else if ran.code == Some(0) && command.ends_with("t.json") {
                let text = fs::read(job.path("t.json")).unwrap();
                assert!(serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok(), "seed {seed}");
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(read > 0 || first == last);
}

const READERS: &[&str] = &["report capture -o r.html", "trace capture -o t.json"];

fn named(all: impl IntoIterator<Item = (&'static str, Vec<u8>)>) -> Vec<(String, Vec<u8>)> {
    all.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect()
}

#[test]
fn captures() {
    let commands = [READERS, &["trace capture -o t.pftrace", "export capture --parquet -o p"]].concat();
    for name in ["nccl", "own-probes", "graph", "stock", "stock-graph", "python", "gloo"] {
        fuzz(files(&repository("tests/captures/v1").join(name), ""), &commands);
    }
    let hosts = crate::made_up::data_parallel(4, 2, 8, |_, _| MS).captures_with(&|host, time| time + host as i64 * MS);
    fuzz(files(&hosts.capture(), ""), READERS);
}

#[test]
fn pytorch_traces() {
    let job = three_dimensions([2, 1, 2], 1, |_, _| MS).traces();
    fuzz(files(&job.capture(), ""), &[READERS, &["export capture -o e"]].concat());
    let operator = |(id, (name, dims)): (u64, (&str, Value))| {
        let args = json!({"Input Dims": dims, "Input type": vec!["float"; 6], "Concrete Inputs": ["1", "8"], "Sequence number": 1, "correlation": id});
        let event = |cat, name: &str, ts, dur| json!({"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": 1, "ts": 100 * id + ts, "dur": dur, "args": args});
        [event("cpu_op", name, 0, 50), event("cuda_runtime", "cudaLaunchKernel", 5, 5), event("kernel", "gemm", 20, 40)]
    };
    let heads = [8, 2, 4, 16];
    let operators = [
        ("aten::addmm", json!([[4], [2, 3], [3, 4]])),
        ("aten::add", json!([[2, 1], [5]])),
        ("_Linear", json!([[4, 3], [2, 3]])),
        ("_LinearBackward", json!([[2, 4]])),
        ("FusedAttnFunc", json!([[], [], [], [3], heads, heads, heads])),
        ("ProfilerStep#1", json!([])),
    ];
    let events = Vec::from_iter((0..).zip(operators).flat_map(operator));
    fuzz(named([("a.json", json!({"traceEvents": events}).to_string().into_bytes())]), READERS);
}

#[test]
fn jax_profiles() {
    fuzz(files(&crate::jax::two_hosts().capture(), ""), READERS);
}

#[test]
fn dumps_logs_and_profiles() {
    let dump = crate::import::dump(&[("01", 1, true), ("01", 2, false), ("02", 1, false)]);
    let pickle = serde_pickle::to_vec(&dump, serde_pickle::SerOptions::new().proto_v2()).unwrap();
    fuzz(named([("dump_0", pickle), ("dump_1", dump.to_string().into_bytes())]), READERS);
    fuzz(files(&crate::import::inspector_logs().capture(), ""), READERS);
    fuzz(named([("ops.csv", crate::import::tt_metal_profile().replace('|', ",").into_bytes())]), READERS);
}

#[test]
fn vendors_profiles() {
    for job in [crate::nsight::export(), crate::rocprof::text_files(), crate::ndtimeline::trace()] {
        fuzz(files(&job.capture(), ""), READERS);
    }
}

#[test]
fn npkit_dumps_and_headers() {
    let job = crate::npkit::dump(
        2,
        "2000000",
        &[0x34, 0x33],
        &[(1, 0), (0x25, 2000), (0x26, 7998), (2, 8000), (1, 9000), (2, 9900)],
    );
    job.put("cpu_events_rank_0_channel_0", crate::npkit::records(&[(0x2f, 9, 1, 10), (0x30, 9, 1, 90)]));
    fuzz(files(&job.capture(), ""), READERS);
    let defines = [
        "TIME_SYNC_GPU 0x33",
        "TIME_SYNC_CPU 0x34",
        "A_ENTRY 1",
        "A_EXIT 2",
        "OP_BASE_ENTRY 37 /* 3 */",
        "OP_BASE_EXIT 0x26",
    ];
    job.put("npkit_event.h", defines.map(|define| format!("#define NPKIT_EVENT_{define}\n")).concat());
    fuzz(files(&job.capture(), ""), &["trace capture --npkit-header capture/npkit_event.h -o t.json"]);
}

#[test]
fn sources_and_rules() {
    let mut tree = files(&crate::patch::make_tree("\n").path(""), "");
    tree.push(("own.toml".to_owned(), fs::read(repository("samples/own_rules.toml")).unwrap()));
    fuzz(tree, &["patch capture --diff", "patch capture --check --rules capture/own.toml"]);
}
