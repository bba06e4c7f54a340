//! `cclscope patch`. The project holds none of NCCL's source, so the tree here is made from the rules themselves; the
//! engine's own tests are in src/patch. The last test takes a real tree.

use crate::harness::{Job, Ran, by_hand, cclscope, repository, run, succeed};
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
        let anchors = self.anchors.iter().map(|(anchor, &count)| format!("use({anchor});\n").repeat(count));
        anchors.chain(self.inner.iter().map(|(name, scope)| format!("{name}() {{\n{}}}\n", scope.text()))).collect()
    }
}

fn make_tree(line_break: &str) -> Job {
    let rules: serde_json::Value =
        toml::from_str(&fs::read_to_string(repository("nccl-patches/nccl/rules.toml")).unwrap()).unwrap();
    let mut files: BTreeMap<&str, Scope> = BTreeMap::new();
    for rule in rules["rule"].as_array().unwrap() {
        let mut scope = files.entry(rule["file"].as_str().unwrap()).or_default();
        for names in rule["in"].as_array().into_iter().flatten() {
            let names: Vec<_> = names.as_str().unwrap().split('|').collect();
            names.iter().for_each(|name| _ = scope.inner.entry(name.to_string()).or_default());
            scope = scope.inner.get_mut(names[0]).unwrap();
        }
        scope.anchors.extend(
            rule["anchor"].as_str().map(|anchor| (anchor.to_owned(), rule["matches"].as_u64().unwrap_or(1) as usize)),
        );
    }
    let job = Job::new();
    let version = "NCCL_MAJOR := 2\nNCCL_MINOR := 30\nNCCL_PATCH := 7\n".to_owned();
    let sources = files.into_iter().map(|(file, scope)| (file, format!("#include <a>\n{}", scope.text())));
    for (file, text) in sources.chain([("makefiles/version.mk", version)]) {
        fs::create_dir_all(job.path(file).parent().unwrap()).unwrap();
        fs::write(
            job.path(file),
            [text.replace('\n', line_break).as_bytes(), b"// Latin-1 in an open line: \xe9"].concat(),
        )
        .unwrap();
    }
    job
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
    assert_says(patch(tree, &["--check"]), 0, "The rules fit NCCL 2.30.7");
    let diff = cclscope([Path::new("patch"), tree, Path::new("--diff")]).output().unwrap().stdout;
    assert!(snapshot(tree) == stock);

    assert_says(patch(tree, &[]), 0, "Patched NCCL 2.30.7");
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
fn a_rule_that_does_not_fit_names_itself_and_leaves_the_tree_untouched() {
    let cases: [(&str, Option<&str>, &str); 4] = [
        (
            "src/transport/net.cc",
            Some("#include <a>\n"),
            "src/transport/net.cc: rule `net-send-begin` doesn't fit: there is no definition of `sendProxyProgress`",
        ),
        ("src/proxy.cc", None, "src/proxy.cc: rule `proxy-sub` doesn't fit: there is no such file"),
        ("src/include/cclscope/abi.h", Some("mine"), "abi.h was not written by cclscope"),
        ("makefiles/version.mk", None, "is not the top of an NCCL source tree"),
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
fn nccls_own_tree_makes_the_round_trip() {
    let Some(source) = by_hand("CCLSCOPE_TEST_NCCL_SOURCE") else { return };
    let copy = Job::new();
    succeed(Command::new("cp").arg("-a").args([source.join("src"), source.join("makefiles"), copy.path("")]));
    patch(&copy.path(""), &["--revert"]);
    check_round_trip(&copy.path(""));
}
