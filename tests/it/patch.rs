//! `cclscope patch`. The project holds none of NCCL's source, so the tree here is made from the rules themselves; the
//! engine's own tests are in src/patch. The last test takes real trees.

use crate::harness::{Job, Ran, by_hand, cclscope, limit_files, repository, run, succeed};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The anchors in a definition, and the definitions in it.
#[derive(Default)]
struct Scope {
    anchors: BTreeMap<String, usize>,
    inner: BTreeMap<String, Scope>,
}

impl Scope {
    fn text(&self) -> String {
        let mut text = String::new();
        for (anchor, &count) in &self.anchors {
            text += &statement_with(anchor).repeat(count);
        }
        for (name, scope) in &self.inner {
            text += &format!("{name}() {{\n{}}}\n", scope.text());
        }
        text
    }

    /// Adds what the rule looks for in its file.
    fn add(&mut self, rule: &Value) {
        let count = rule["matches"].as_u64().unwrap_or(1) as usize;
        let anchor = rule["only_in"][0].as_str().or(rule["anchor"].as_str()).or(rule["anchor"][0].as_str());
        let mut scope = self;
        for names in rule["in"].as_array().into_iter().flatten().map(choices) {
            // A rule for two definitions has its matches there.
            if names.len() == count && (anchor.is_none() || scope.inner.contains_key(&names[1 % count])) {
                for name in &names {
                    scope.inner.entry(name.clone()).or_default();
                }
            }
            let known = names.iter().find(|&name| scope.inner.contains_key(name));
            scope = scope.inner.entry(known.unwrap_or(&names[0]).clone()).or_default();
        }
        scope.anchors.extend(anchor.map(|anchor| (anchor.to_owned(), count)));
    }
}

/// A statement that has these tokens in it, with their open brackets closed.
fn statement_with(tokens: &str) -> String {
    let still_open = |open: char, close: char| tokens.matches(open).count() - tokens.matches(close).count();
    match still_open('{', '}') {
        0 => format!("use({tokens}{});\n", ")".repeat(still_open('(', ')'))),
        braces => format!("{tokens}{}\n", "}".repeat(braces)),
    }
}

/// Names that fit a rule's pattern.
fn choices(pattern: &Value) -> Vec<String> {
    let names = pattern.as_str().unwrap().split('|');
    names.filter(|name| !name.starts_with('!')).map(|name| name.replace('*', "x")).collect()
}

/// The built-in rules for NCCL or RCCL at version 2.`minor`.7.
fn rules_for(library: &str, minor: u32) -> Vec<Value> {
    let minor_of = |version: &Value| Some(version.as_str()?.split('.').nth(1)?.parse::<u32>().unwrap());
    let mut rules = Vec::new();
    let folders: &[&str] = if library == "RCCL" { &["rccl", "nccl"] } else { &["nccl"] };
    for folder in folders {
        let text = fs::read_to_string(repository(&format!("nccl-patches/{folder}/rules.toml"))).unwrap();
        rules.extend(toml::from_str::<Value>(&text).unwrap()["rule"].as_array().unwrap().iter().cloned());
    }
    rules.retain(|rule| {
        minor_of(&rule["since"]).is_none_or(|since| since <= minor)
            && minor_of(&rule["below"]).is_none_or(|below| minor < below)
            && rule["libraries"].as_array().is_none_or(|libraries| libraries.contains(&library.into()))
    });
    rules
}

fn write(tree: &Job, file: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(tree.path(file).parent().unwrap()).unwrap();
    fs::write(tree.path(file), content).unwrap();
}

fn make_tree_of(library: &str, minor: u32, line_break: &str) -> Job {
    let mut texts = BTreeMap::new();
    texts.insert(
        "makefiles/version.mk".to_owned(),
        format!("NCCL_MAJOR := 2\nNCCL_MINOR := {minor}\nNCCL_PATCH := 7\n"),
    );
    let mut sources: BTreeMap<String, Scope> = BTreeMap::new();
    for rule in rules_for(library, minor).iter().filter(|rule| rule["matches"] != "any") {
        let file = choices(&rule["file"]).remove(0);
        if file == "CMakeLists.txt" {
            texts.insert(file, format!("project(rccl)\n{})\n", rule["anchor"].as_str().unwrap()));
        } else {
            sources.entry(file).or_default().add(rule);
        }
    }
    texts.extend(sources.into_iter().map(|(file, scope)| (file, format!("#include <a>\n{}", scope.text()))));
    let job = Job::new();
    for (file, text) in texts {
        write(&job, &file, [text.replace('\n', line_break).as_bytes(), b"// Latin-1 in an open line: \xe9\r"].concat());
    }
    job
}

pub fn make_tree(line_break: &str) -> Job {
    make_tree_of("NCCL", 30, line_break)
}

/// Every file and folder, with its mode and its bytes.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut all = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        all.extend(path.is_dir().then(|| snapshot(&path)).into_iter().flatten());
        all.insert(
            path.clone(),
            (fs::symlink_metadata(&path).unwrap().permissions().mode(), fs::read(&path).unwrap_or_default()),
        );
    }
    all
}

fn patch(tree: &Path, flags: &[&str]) -> Ran {
    run(cclscope([Path::new("patch"), tree]).args(flags))
}

#[track_caller]
fn assert_says(ran: Ran, code: i32, words: &str) {
    assert!(
        ran.code == Some(code) && (ran.stdout.clone() + &ran.stderr).contains(words),
        "{}{}",
        ran.stdout,
        ran.stderr
    );
}

fn check_round_trip(tree: &Path) {
    let stock = snapshot(tree);
    assert_says(patch(tree, &["--check"]), 0, "The rules fit ");
    let diff = cclscope([Path::new("patch"), tree, Path::new("--diff")]).output().unwrap().stdout;
    assert!(snapshot(tree) == stock);

    assert_says(patch(tree, &[]), 0, "Patched ");
    let patched = snapshot(tree);
    assert!(patched != stock);
    assert_says(patch(tree, &[]), 0, "already patched");
    assert_eq!(patch(tree, &["--diff"]).stdout, "");
    assert!(snapshot(tree) == patched);

    assert_says(patch(tree, &["--revert"]), 0, "Took the probes out");
    assert!(snapshot(tree) == stock);
    assert_says(patch(tree, &["--revert"]), 0, "has no probes");

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, diff).unwrap();
    succeed(Command::new("git").args(["apply", "--whitespace=nowarn"]).arg(file.path()).current_dir(tree));
    // git gives files modes of its own.
    assert!(snapshot(tree).into_values().map(|file| file.1).eq(patched.into_values().map(|file| file.1)));
}

#[test]
fn patching_twice_changes_nothing_and_reverting_restores_every_byte() {
    for line_break in ["\n", "\r\n"] {
        let tree = make_tree(line_break);
        fs::set_permissions(tree.path("src/init.cc"), fs::Permissions::from_mode(0o755)).unwrap();
        check_round_trip(&tree.path(""));
    }
}

#[test]
fn the_newest_nccl_and_rccl_make_the_round_trip() {
    let nccl = make_tree_of("NCCL", 31, "\n");
    prepend(&nccl, "src/enqueue/enqueue.cc", fs::read(nccl.path("src/enqueue.cc")).unwrap());
    fs::remove_file(nccl.path("src/enqueue.cc")).unwrap();
    check_round_trip(&nccl.path(""));
    check_round_trip(&make_tree_of("RCCL", 28, "\n").path(""));
}

/// Puts lines at the start of one of the tree's files.
fn prepend(tree: &Job, file: &str, lines: impl AsRef<[u8]>) {
    write(tree, file, [lines.as_ref(), b"\n", &fs::read(tree.path(file)).unwrap()].concat());
}

#[test]
fn a_tree_that_reads_the_whole_of_a_word_with_our_bits_is_refused() {
    let cases = [
        ("prims_simple.h", "int checkAbort(int& word, int, int&) { return word; }", "simple-abort-check"),
        ("prims_simple.h", "bool busy() { return flags && other; }", "flags-word"),
        ("primitives.h", "int checkAbort(int& abortCache) { return abortCache; }", "shared-abort-check"),
    ];
    for (file, code, rule) in cases {
        let (tree, file) = (make_tree("\n"), format!("src/device/{file}"));
        prepend(&tree, &file, code);
        let before = snapshot(&tree.path(""));
        let ran = patch(&tree.path(""), &[]);
        assert!(ran.stderr.contains("corrupt the job's results"), "{}", ran.stderr);
        assert_says(ran, 1, &format!("{file}: rule `{rule}` doesn't fit: line 1 uses"));
        assert!(snapshot(&tree.path("")) == before);
    }
    let tree = make_tree("\n");
    prepend(
        &tree,
        "src/device/prims_simple.h",
        "int flags; // flags\nvoid spin() { checkAbort(flags, Aborted, spins); }",
    );
    assert_says(patch(&tree.path(""), &[]), 0, "Patched ");
}

#[test]
fn ll_and_ll128_keep_their_events_out_of_the_abort_flag() {
    for (library, minor) in [("NCCL", 25), ("NCCL", 26), ("RCCL", 25), ("RCCL", 26), ("RCCL", 28)] {
        let tree = make_tree_of(library, minor, "\n");
        let files = ["src/device/prims_ll.h", "src/device/prims_ll128.h"];
        for file in files {
            prepend(&tree, file, "int checkAbort(int& abort) { return abort; }");
        }
        assert_says(patch(&tree.path(""), &[]), 0, &format!("Patched {library}"));
        for file in files {
            let text = String::from_utf8_lossy(&fs::read(tree.path(file)).unwrap()).into_owned();
            assert_eq!(text.matches("int cclscopeEvents = 0;").count(), 1, "{library} 2.{minor} {file}");
            assert!(!text.lines().any(|line| line.contains("cclscope rule") && line.contains("abort")), "{text}");
        }
    }
}

#[test]
fn reverting_keeps_what_the_user_edited_meanwhile() {
    let tree = make_tree("\n");
    let (file, edit) = (tree.path("src/init.cc"), b"int mine; // cclscope is not why\n");
    let stock = fs::read(&file).unwrap();
    patch(&tree.path(""), &[]);
    fs::write(&file, [&edit[..], &fs::read(&file).unwrap()].concat()).unwrap();
    patch(&tree.path(""), &["--revert"]);
    assert_eq!(fs::read(&file).unwrap(), [&edit[..], &stock].concat());
}

#[test]
fn a_patch_that_is_interrupted_leaves_every_file_whole_and_can_be_finished() {
    let (tree, whole) = (make_tree("\n"), make_tree("\n"));
    let contents = |tree: &Job| {
        BTreeMap::from_iter(
            snapshot(&tree.path(""))
                .into_iter()
                .map(|(path, file)| (path.strip_prefix(tree.path("")).unwrap().to_owned(), file.1)),
        )
    };
    let stock = contents(&tree);
    assert_says(patch(&whole.path(""), &[]), 0, "Patched ");
    let patched = contents(&whole);
    // The system ends it at the first file that is larger.
    for limit in [0, 2000, 6000] {
        assert_ne!(run(limit_files(&mut cclscope([Path::new("patch"), &tree.path("")]), limit)).code, Some(0));
        assert!(
            contents(&tree).iter().all(|(path, bytes)| stock.get(path) == Some(bytes) || path.ends_with("cclscope"))
        );
    }
    // As if it were killed while it moved the files into their places.
    fs::write(tree.path("src/proxy.cc"), &patched[Path::new("src/proxy.cc")]).unwrap();
    assert_says(patch(&tree.path(""), &[]), 0, "Patched ");
    assert!(contents(&tree) == patched);
}

#[test]
fn a_rule_that_does_not_fit_names_itself_and_leaves_the_tree_untouched() {
    let cases: [(&str, Option<&str>, &str); 4] = [
        (
            "src/transport/net.cc",
            Some("#include <a>\n"),
            "src/transport/net.cc: rule `net-send-begin` doesn't fit: there is no definition of `sendProxyProgress`",
        ),
        ("src/proxy.cc", None, "src/proxy.cc: rule `proxy-peer` doesn't fit: there is no such file"),
        ("src/include/cclscope/abi.h", Some("mine"), "abi.h was not written by cclscope"),
        ("makefiles/version.mk", None, "is not the top of an NCCL, RCCL, MSCCL, MSCCL++, vLLM"),
    ];
    for (file, text, message) in cases {
        let tree = make_tree("\n");
        fs::create_dir_all(tree.path(file).parent().unwrap()).unwrap();
        text.map_or_else(|| fs::remove_file(tree.path(file)), |text| fs::write(tree.path(file), text)).unwrap();
        let before = snapshot(&tree.path(""));
        for flags in [&[][..], &["--check"], &["--diff"]] {
            assert_says(patch(&tree.path(""), flags), 1, message);
        }
        assert!(snapshot(&tree.path("")) == before);
    }
    assert_says(patch(Path::new("."), &["--check", "--revert"]), 2, "cannot be used with");
}

#[test]
fn an_unknown_release_is_tried_and_one_that_is_too_old_is_refused() {
    let tree = make_tree_of("NCCL", 31, "\n");
    let release = |minor| {
        fs::write(
            tree.path("makefiles/version.mk"),
            format!("NCCL_MAJOR := 2\nNCCL_MINOR := {minor}\nNCCL_PATCH := 0\n"),
        )
        .unwrap()
    };
    release(16);
    assert_says(patch(&tree.path(""), &[]), 1, "there are no rules for releases before 2.17.1");
    release(99);
    assert_says(patch(&tree.path(""), &["--check"]), 0, "warning: it is NCCL 2.99.0, and the rules are for 2.17.1 to");
    fs::write(tree.path("src/proxy.cc"), "").unwrap();
    assert_says(patch(&tree.path(""), &[]), 1, "rule `proxy-peer` doesn't fit");
}

#[test]
fn the_tutorials_rules_go_in_and_come_out_without_their_file() {
    let (tree, rules) = (make_tree("\n"), repository("samples/own_rules.toml"));
    let (flags, file) = (["--rules", rules.to_str().unwrap()], tree.path("src/device/all_reduce.h"));
    assert_says(patch(&tree.path(""), &flags), 1, "rule `my-ring` doesn't fit: there is no such file");
    fs::write(&file, "void runRing() {\n  go();\n}\n").unwrap();
    fs::write(
        tree.path("src/enqueue.cc"),
        [&fs::read(tree.path("src/enqueue.cc")).unwrap()[..], b"\nvoid ncclLaunchKernel() {\n}\n"].concat(),
    )
    .unwrap();
    let stock = snapshot(&tree.path(""));
    assert_says(patch(&tree.path(""), &flags), 0, "Patched");
    assert!(fs::read_to_string(&file).unwrap().starts_with("void runRing() {\n  CCLSCOPE_KERNEL_SPAN(\"my ring\");"));
    assert_says(patch(&tree.path(""), &["--revert"]), 0, "Took");
    assert!(snapshot(&tree.path("")) == stock);
    fs::write(tree.path("bad.toml"), "[[rule]]\nname = 'x'\nfiel = 'y'\n").unwrap();
    assert_says(
        patch(&tree.path(""), &["--rules", tree.path("bad.toml").to_str().unwrap()]),
        1,
        "bad.toml: TOML parse error at line 3",
    );
}

/// The names that the rules for a custom all-reduce look for, in code of our own.
const ALL_REDUCE: &str = "#include <a>
struct Signal {\n  int a;\n};
struct __align__(16) RankSignals {\n  int a;\n};
void BARRIER() {\n  while (look() != flag);\n  while (look() != val);\n}
void cross_device_reduce_1stage() {\n  FIRST>();\n  add();\n  SECOND>();\n}
void cross_device_reduce_2stage() {\n  FIRST>();\n  add();\n  SECOND>();\n}
class CustomAllreduce {\n  CustomAllreduce() {\n    start();\n  }\n};
";

#[test]
fn a_custom_all_reduce_is_patched_in_a_checkout_and_in_an_installed_package() {
    let vllm = ["barrier_at_end", "barrier_at_start<2", "barrier_at_end<2"];
    let flashinfer = ["multi_gpu_barrier", "multi_gpu_barrier<ngpus, true", "multi_gpu_barrier<ngpus, false"];
    for (file, [barrier, first, second], subject) in [
        ("csrc/custom_all_reduce.cuh", vllm, "vLLM in"),
        ("include/flashinfer/comm/vllm_custom_all_reduce.cuh", flashinfer, "FlashInfer in"),
        ("data/include/flashinfer/comm/vllm_custom_all_reduce.cuh", flashinfer, "FlashInfer 0.6.1 in"),
    ] {
        let tree = Job::new();
        write(&tree, file, ALL_REDUCE.replace("BARRIER", barrier).replace("FIRST", first).replace("SECOND", second));
        write(&tree, "_build_meta.py", "__version__ = \"0.6.1.post2\"\n");
        assert_says(patch(&tree.path(""), &["--check"]), 0, subject);
        check_round_trip(&tree.path(""));
        assert!(tree.path(file).with_file_name("cclscope/probes.h").exists());
    }
}

#[test]
fn each_kind_of_folder_is_known_and_is_left_alone_if_a_rule_does_not_fit() {
    let nccl = "#define NCCL_MAJOR 2\n#define NCCL_MINOR 30\n#define NCCL_PATCH 7\n";
    let nvshmem = ["MAJOR", "MINOR", "PATCH"].map(|part| format!("#define NVSHMEM_VENDOR_{part}_VERSION 5\n")).concat();
    for (files, text, words) in [
        (&["csrc/custom_all_reduce.cuh"][..], "#include <a>\n", "rule `team-id` doesn't fit"),
        (&["csrc/kernels/legacy/internode_ll.cu"], "", "rule `v1-glue` doesn't fit"),
        (&["csrc/kernels/internode_ll.cu"], "", "rule `early-glue` doesn't fit"),
        (&["include/deep_ep/common/comm.cuh"], "", "buffers/elastic.py: rule `attach` doesn't fit"),
        (&["include/nccl_device.h", "include/nccl.h"], nccl, "rule `lsa-glue` doesn't fit"),
        (&["include/c_api/nvshmem_version.h"], &nvshmem, "it is NVSHMEM 5.5.5, and the rules are for 3.4.5 to"),
        (&["distributed/device_communicators/a.py"], "", "is an installed vLLM, whose kernels are built already"),
        (&["include/nccl.h"], nccl, "is an installed NCCL without the device API"),
    ] {
        let tree = Job::new();
        files.iter().for_each(|file| write(&tree, file, text));
        let before = snapshot(&tree.path(""));
        assert_says(patch(&tree.path(""), &[]), 1, words);
        assert!(snapshot(&tree.path("")) == before);
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_TREES"]
fn the_libraries_own_trees_make_the_round_trip() {
    for source in std::env::split_paths(&by_hand("CCLSCOPE_TEST_TREES")) {
        println!("{}", source.display());
        let copy = Job::new();
        succeed(Command::new("cp").arg("-a").args([source.join("."), copy.path("")]));
        patch(&copy.path(""), &["--revert"]);
        check_round_trip(&copy.path(""));
        patch(&copy.path(""), &["--revert"]);
        let mut to_crlf = Command::new("find");
        to_crlf.arg(copy.path("")).args([
            "-type",
            "f",
            "-regex",
            r".*\.\(h\|hpp\|cuh\|cc\|cu\|mk\|txt\)",
            "-exec",
            "sed",
            "-i",
            r"s/\r*$/\r/",
            "{}",
            "+",
        ]);
        succeed(&mut to_crlf);
        check_round_trip(&copy.path(""));
    }
}
