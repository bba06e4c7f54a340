//! Files as users keep them: packed, copied, damaged, and with several runs in one tree.

mod incomplete;

use crate::harness::{CCLSCOPE, Job, Ran, cclscope, run, succeed};
use crate::import::{dump, gzip, inspector_logs, tt_metal_profile};
use crate::made_up::{MS, data_parallel};
use crate::npkit::records;
use crate::report::Report;
use rusqlite::Connection;
use serde_json::{Value, json};
use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

const HOUR: i64 = 3_600_000 * MS;

#[derive(Clone)]
struct NamedFile {
    name: String,
    bytes: Vec<u8>,
}

fn file(name: &str, bytes: impl AsRef<[u8]>) -> NamedFile {
    NamedFile { name: name.to_owned(), bytes: bytes.as_ref().to_vec() }
}

fn files_below(folder: &Path) -> Vec<NamedFile> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if path.is_dir() {
            files.extend(within(name, &files_below(&path)));
        } else {
            files.push(file(name, fs::read(&path).unwrap()));
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    files
}

fn within(folder: &str, files: &[NamedFile]) -> Vec<NamedFile> {
    files.iter().map(|each| file(&format!("{folder}/{}", each.name), &each.bytes)).collect()
}

fn tree(files: &[NamedFile]) -> Job {
    let job = Job::new();
    for each in files {
        job.put(&each.name, &each.bytes);
    }
    job
}

/// The names are written as they are, however bad.
fn tar(files: &[NamedFile]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for each in files {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..each.name.len()].copy_from_slice(each.name.as_bytes());
        header.set_size(each.bytes.len() as u64);
        header.set_cksum();
        archive.append(&header, &each.bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn zip(files: &[NamedFile]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for each in files {
        archive.start_file(&each.name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(&each.bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// Runs a command in the job's folder, and checks that it neither leaves nor names its scratch folder.
fn run_in(job: &Job, command: &mut Command) -> Ran {
    let scratch = job.path("scratch");
    fs::create_dir_all(&scratch).unwrap();
    let ran = run(command.current_dir(job.capture()).env("TMPDIR", &scratch));
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    assert!(!ran.stdout.contains("/scratch") && !ran.stderr.contains("/scratch"), "{}", ran.stderr);
    ran
}

#[track_caller]
fn report(files: &[NamedFile], arguments: &[&str]) -> Report {
    let ran = run_in(&tree(files), cclscope(["report", "--json"]).args(arguments));
    assert_eq!(ran.code, Some(0), "{}", ran.stderr);
    Report(serde_json::from_str(&ran.stdout).unwrap())
}

#[track_caller]
fn assert_refused(only: NamedFile, cause: &str) {
    let ran = run_in(&tree(std::slice::from_ref(&only)), &mut cclscope(["report", &only.name]));
    assert!(ran.code == Some(1) && ran.stderr.contains(&only.name) && ran.stderr.contains(cause), "{}", ran.stderr);
}

fn without_warnings(mut report: Report) -> Value {
    report.0["warnings"].take();
    report.0
}

/// Each of these makes the files of a run of four ranks, or of two. Run 1 is an hour after run 0, and differs from it.
const FORMATS: [fn(i64) -> Vec<NamedFile>; 9] =
    [captures, traces, npkit, flight_recorder, inspector, tt_metal, nsight, rocprof, ndtimeline];

fn captures(run: i64) -> Vec<NamedFile> {
    let job = data_parallel(4, 2, 3 + run as usize, |_, _| MS).captures_with(&|_, time| time + run * HOUR);
    files_below(&job.capture())
}

fn traces(run: i64) -> Vec<NamedFile> {
    let job = data_parallel(4, 2, 3 + run as usize, |_, _| MS).traces_with(&|_, time| time + run * HOUR);
    files_below(&job.capture())
}

fn npkit(run: i64) -> Vec<NamedFile> {
    let start = 1_790_000_000_000_000_000 + (run * HOUR) as u64;
    let buffer = records(&[(0x34, 0, 0, start), (0x33, 0, 0, 0), (1, 4000, 0, 10), (2, 4000, 0, 5000 + run as u64)]);
    npkit_ranks(&[buffer.clone(), buffer])
}

fn npkit_ranks(buffers: &[Vec<u8>]) -> Vec<NamedFile> {
    let mut files = Vec::new();
    for (rank, buffer) in buffers.iter().enumerate() {
        files.push(file(&format!("gpu_events_rank_{rank}_buf_0"), buffer));
        files.push(file(&format!("gpu_clock_rate_rank_{rank}"), "1000000"));
        files.push(file(&format!("cpu_clock_period_num_rank_{rank}"), "1"));
        files.push(file(&format!("cpu_clock_period_den_rank_{rank}"), "1000000000"));
    }
    files
}

/// The two ranks' files are the same, and are no copies.
fn flight_recorder(run: i64) -> Vec<NamedFile> {
    let calls = Vec::from_iter((1..=2 + run as u64).map(|seq| ("01", seq, true)));
    let text = dump(&calls).to_string().replace("17000000", &format!("1700000{run}"));
    vec![file("trace_0", &text), file("trace_1", &text)]
}

fn inspector(run: i64) -> Vec<NamedFile> {
    let mut files = files_below(&inspector_logs().capture());
    for each in &mut files {
        let text = String::from_utf8_lossy(&each.bytes).replace("0xab", &format!("0xa{run}"));
        each.bytes = text.replace("17000000", &format!("1700000{run}")).into_bytes();
    }
    files
}

fn tt_metal(run: i64) -> Vec<NamedFile> {
    vec![file("ops.csv", tt_metal_profile().replace("20000", &format!("2{run}000")))]
}

fn edited_databases(job: Job, statement: &str) -> Vec<NamedFile> {
    for database in files_below(&job.capture()) {
        Connection::open(job.capture().join(database.name)).unwrap().execute_batch(statement).unwrap();
    }
    files_below(&job.capture())
}

fn nsight(run: i64) -> Vec<NamedFile> {
    let later = format!(
        "UPDATE TARGET_INFO_SESSION_START_TIME SET utcEpochNs = utcEpochNs + {run} * {HOUR};
        UPDATE NVTX_EVENTS SET jsonText = replace(jsonText, '1737', '173{run}')"
    );
    edited_databases(crate::nsight::export(), &later)
}

fn rocprof(run: i64) -> Vec<NamedFile> {
    edited_databases(crate::rocprof::databases(), &format!("UPDATE kernels SET end = end + 1000 * {run}"))
}

/// Writing one starts Python, so each is written once.
fn ndtimeline(run: i64) -> Vec<NamedFile> {
    static RUNS: [OnceLock<Vec<NamedFile>>; 2] = [OnceLock::new(), OnceLock::new()];
    let write = || files_below(&crate::ndtimeline::written(1 + run as u32, "pandas").capture());
    RUNS[run as usize].get_or_init(write).clone()
}

#[test]
fn packed_files_give_the_same_report_as_their_folder() {
    for format in FORMATS {
        let files = format(0);
        let expected = report(&files, &["."]);
        let from_macos =
            [within("job", &files), vec![file("__MACOSX/job/._a", "x"), file("job/._b.ccls", "x")]].concat();
        let each_compressed = |extension: &str, compress: fn(&[u8]) -> Vec<u8>| {
            Vec::from_iter(files.iter().map(|each| file(&format!("{}.{extension}", each.name), compress(&each.bytes))))
        };
        for archive in [
            file("a.tar", tar(&files)),
            file("a.tgz", gzip(&tar(&from_macos))),
            file("a.tar.zst", zstd(&tar(&each_compressed("gz", gzip)))),
            file("download", zip(&from_macos)),
            file("a.zip.gz", gzip(&zip(&[file("inner/b.tgz", gzip(&tar(&files)))]))),
        ] {
            assert_eq!(report(std::slice::from_ref(&archive), &[&archive.name]), expected, "{}", archive.name);
        }
        assert_eq!(report(&each_compressed("zst", zstd), &["."]), expected);
    }
}

#[test]
fn every_command_reads_an_archive_and_cleans_up() {
    let job = tree(&[file("a.zip", zip(&captures(0)))]);
    for command in [
        "trace a.zip -o ../t.json",
        "export a.zip -o ../traces",
        "export --parquet a.zip -o ../tables",
        "diff a.zip a.zip",
        "watch --once a.zip",
    ] {
        let ran = run_in(&job, &mut cclscope(command.split(' ')));
        assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""), "{command}");
    }
    assert_eq!(run_in(&job, &mut cclscope(["report", "a.zip", "--attempt", "2"])).code, Some(1));
}

#[test]
fn no_member_leads_out_of_its_archive() {
    let outside = tree(&traces(1));
    let mut links = tar::Builder::new(Vec::new());
    for entry_type in [tar::EntryType::Symlink, tar::EntryType::Link] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(entry_type);
        header.set_size(0);
        links.append_link(&mut header, "link", outside.capture()).unwrap();
    }
    let absolute = outside.capture().join("absolute");
    let bad = [file("../../../up", "x"), file("link/through", "x"), file(absolute.to_str().unwrap(), "x")];
    let archive = [links.into_inner().unwrap(), tar(&bad), tar(&traces(0))].concat();
    let found = report(&[file("a.tar", archive)], &["a.tar"]);
    found.assert_says("warnings", "a.tar/../../../up: left out, since its name leads out of the archive");
    found.assert_says("warnings", "a.tar/link: left out, since it is a link");
    assert_eq!(without_warnings(found), without_warnings(report(&traces(0), &["."])));
    assert_eq!(outside.files().len(), 4);
}

#[test]
fn an_archive_that_is_cut_short_gives_its_whole_members() {
    for (name, bytes) in [("a.tgz", gzip(&tar(&inspector(0)))), ("a.zip", zip(&inspector(0)))] {
        let found = report(&[file(name, &bytes[..bytes.len() * 6 / 10])], &[name]);
        found.assert_says("warnings", &format!("{name}: it is cut short or damaged"));
        assert!((1..4).contains(&found.rows("ranks").len()));
    }
}

#[test]
fn what_grows_or_nests_past_the_limits_is_refused() {
    let spaces = vec![b' '; 80 << 20];
    assert_refused(file("a.zst", zstd(&[b"{\"traceEvents\": [", &spaces[..]].concat())), "grows by over 200 times");
    assert_refused(file("a.tar.zst", zstd(&tar(&[file("spaces", spaces)]))), "grows by over 200 times");
    let nested = (0..5).fold(traces(0), |files, _| vec![file("a.zip", zip(&files))]);
    assert_refused(nested[0].clone(), "packed over 4 levels deep");
}

#[test]
fn a_copy_counts_once() {
    for format in FORMATS {
        let files = format(0);
        let expected = without_warnings(report(&files, &["."]));
        let first = &files[0];
        for copies in [
            within("backup", &files),
            vec![file("all.tgz", gzip(&tar(&files)))],
            vec![file(&format!("{}.gz", first.name), gzip(&first.bytes))],
        ] {
            let found = report(&[files.clone(), copies].concat(), &["."]);
            found.assert_says("warnings", "a copy of");
            assert_eq!(without_warnings(found), expected, "{}", first.name);
        }
    }
    let files = flight_recorder(0);
    let found = report(&[&files[..], &[file("trace_1 (copy)", &files[1].bytes)]].concat(), &["."]);
    assert_eq!(found["warnings"], json!(["./trace_1 (copy): left out, since it is a copy of ./trace_0"]));
}

#[test]
fn a_copy_that_broke_off_is_no_run_of_its_own() {
    let rows = String::from_iter((0..500).map(|row| format!("AllGather,0,{}\n", 1000 + row)));
    let whole = format!("OP CODE,DEVICE ID,DEVICE KERNEL DURATION [ns]\n{rows}");
    let found = report(&[file("ops.csv", &whole), file("part.csv", &whole[..5000])], &["."]);
    assert_eq!(found["warnings"], json!(["./part.csv: left out, since it is a copy of ./ops.csv"]));
    assert_eq!(found.rows("collectives").len(), 500);
}

#[test]
fn two_runs_are_never_merged() {
    for format in FORMATS {
        let both = [within("first", &format(0)), within("second", &format(1))].concat();
        let newest = report(&both, &["."]);
        for words in ["2 attempts", "1 is ./first/", "2 is ./second/", "--attempt"] {
            newest.assert_says("warnings", words);
        }
        assert_eq!(without_warnings(newest), without_warnings(report(&format(1), &["."])));
        assert_eq!(report(&both, &[".", "--attempt", "1"]), report(&format(0), &["."]));
    }
}

#[test]
fn the_newest_run_goes_by_time_and_takes_only_its_own_folders_files() {
    for format in [captures, npkit, inspector] {
        let files = [within("a", &format(1)), within("b", &format(0)), within("b", &tt_metal(0))].concat();
        let found = report(&files, &["."]);
        found.assert_says("warnings", "other runs' folders: ./b/ops.csv");
        assert_eq!(without_warnings(found), without_warnings(report(&format(1), &["."])));
    }
}

#[test]
fn another_tools_run_is_left_out() {
    let expected = report(&captures(1), &["."]);
    let on_other_hosts = inspector(0)
        .into_iter()
        .map(|log| file(&log.name, String::from_utf8_lossy(&log.bytes).replace("node", "other")));
    for (other, cause) in [
        (on_other_hosts.collect(), "other processes, at another time"),
        (rocprof(0), "no clock in common"),
        (tt_metal(0), "no clock in common"),
        (ndtimeline(0), "no clock in common"),
    ] {
        let found = report(&[within("a", &captures(1)), within("b", &other)].concat(), &["."]);
        found.assert_says("warnings", &format!("./b/{}", other[0].name));
        found.assert_says("warnings", cause);
        assert_eq!(without_warnings(found), without_warnings(Report(expected.0.clone())));
    }
}

#[test]
fn two_profilers_kernels_of_one_rank_are_not_added_up() {
    let found = report(&[traces(0), nsight(0)].concat(), &["."]);
    found.assert_says("warnings", "./all.sqlite: left out, as another run");
    assert_eq!(without_warnings(found), without_warnings(report(&traces(0), &["."])));
}

#[test]
fn a_log_that_repeats_its_lines_may_grow_more_than_other_files() {
    let line = "box:7:7 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x10 recvbuff 0x10 count 8 datatype 7 op 0 root 0 \
                comm 0xab [nranks=1] stream 0x1\n";
    let step = format!("{line}{}\n", "loss is fine ".repeat(2500));
    let found = report(&[file("job.log.zst", zstd(step.repeat(2500).as_bytes()))], &["."]);
    assert_eq!(found.rows("collectives").len(), 2500);
}

#[test]
fn another_kind_of_packing_is_named() {
    assert_refused(file("a.tar.xz", b"\xfd7zXZ\0\0\x04"), "it is packed with xz");
}

#[test]
fn hosts_folders_are_one_run() {
    for format in [traces, npkit, flight_recorder, inspector] {
        let files = format(0);
        let (first_host, second_host) = files.split_at(files.len() / 2);
        assert_eq!(
            report(&[within("a", first_host), within("b", second_host)].concat(), &["."]),
            report(&files, &["."])
        );
    }
}

#[test]
fn a_damaged_file_is_named_and_the_others_are_read() {
    let damaged = [
        file("stray.json", "[{\"ph\":7}"),
        file("deep.json", format!("{{\"traceEvents\": [{{\"ph\": \"X\", \"args\": {}", "[".repeat(100_000))),
        file("dump_9", b"\x80\x02}q\x00(X\x09\x00\x00\x00pg_configq\x01}X\x07\x00\x00\x00entries"),
        file("other.log", "{\"coll_perf\": {}}"),
        file("other.csv", "OP CODE,DEVICE KERNEL DURATION [ns]\nMatmul,soon\n"),
        file("empty.ccls", ""),
        file("broken.gz", b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xff\xff\xff\xff"),
        file("gpu_clock_rate_rank_7", "fast"),
        file("notes.txt", "hello"),
    ];
    for format in FORMATS {
        let found = report(&[file("a.zip", zip(&[&format(0)[..], &damaged].concat()))], &["a.zip"]);
        for each in &damaged {
            found.assert_says("warnings", &format!("a.zip/{}", each.name));
        }
        assert_eq!(found["performance"], report(&format(0), &["."])["performance"]);
    }
    assert_eq!(run_in(&tree(&damaged[2..]), &mut cclscope(["report", "."])).code, Some(1));
}

#[test]
fn the_terminal_gets_a_few_lines_about_many_files_and_the_json_names_them_all() {
    let mut files = inspector(0);
    files.extend((0..500).map(|number| file(&format!("notes-{number}.txt"), "hello")));
    files.extend((0..100).map(|number| file(&format!("{number}.ccls"), "")));
    files.push(file("cclscope.control", "stop 1\n"));
    let ran = run_in(&tree(&files), &mut cclscope(["report", ".", "--json"]));
    assert!(ran.stderr.lines().count() < 40 && ran.stderr.len() < 5000, "{}", ran.stderr);
    assert!(ran.stderr.contains("500 files are skipped"));
    assert_eq!(ran.stdout.matches("notes-").count() + ran.stdout.matches(".ccls").count(), 600);
}

#[test]
fn running_out_of_memory_is_an_error_and_leaves_no_scratch_folder() {
    let entries = "[],".repeat(10 << 20);
    let log = format!("{{\"coll_perf\": [{entries}[]]}}");
    let job = tree(&[file("a.tar", tar(&[file("a.log", log)]))]);
    let mut command = Command::new("prlimit");
    command.args(["--data=200000000", CCLSCOPE, "report", "a.tar"]).env("RAYON_NUM_THREADS", "2");
    let ran = run_in(&job, &mut command);
    assert!(ran.code == Some(1) && ran.stderr.contains("doesn't fit into memory"), "{}", ran.stderr);
}

#[test]
fn a_name_starts_no_line_and_steers_no_terminal() {
    let mut files = inspector(0);
    for each in &mut files {
        let text = String::from_utf8_lossy(&each.bytes);
        each.bytes = text.replace("node", "\\n=EVIL\\u001b[2J\\r").replace("0xa0", "x\\n=EVIL\\u009b").into_bytes();
    }
    files.push(file("a\n=EVIL\x1b.ccls", ""));
    let job = tree(&files);
    let mut outputs = Vec::new();
    for command in ["report .", "watch --once . --prometheus ../m.prom", "diff . .", "report a\n=EVIL\x1b.ccls"] {
        let ran = run_in(&job, &mut cclscope(command.split(' ')));
        outputs.extend([ran.stdout, ran.stderr]);
    }
    for (name, table) in [("ranks.csv", "ranks"), ("collectives.csv", "collectives"), ("r.html", "ranks")] {
        succeed(cclscope(["report", "--table", table]).arg(job.capture()).arg("-o").arg(job.path(name)));
        outputs.push(fs::read_to_string(job.path(name)).unwrap());
    }
    outputs.push(fs::read_to_string(job.path("m.prom")).unwrap());
    assert!(outputs[0].contains("\\n=EVIL"));
    for output in outputs {
        assert!(!output.contains("\n=EVIL") && output.chars().all(|c| c == '\n' || !c.is_control()), "{output}");
    }
}
