//! The README and docs/: their commands run, their options exist, and their links lead somewhere.

use crate::harness::{Job, built, cclscope, repository, succeed, tool};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

pub fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.filter(|path| path.extension().unwrap() == "md").chain([repository("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

/// The user's job is a sample, and what would start it elsewhere starts it here. tests/install has the lines that install.
#[test]
fn each_pages_commands_run_in_their_order() {
    let python = format!(
        "exec {} --standalone --local-addr 127.0.0.1 --nproc-per-node 2 samples/pipeline.py",
        tool("python/bin/torchrun").display()
    );
    let stand_ins = [
        ("torchrun", python),
        ("job", format!("exec {}", built("samples/ring_allreduce-host").display())),
        ("vllm", "exec job".to_owned()),
        ("ray", "exec job".to_owned()),
        ("srun", "while [ \"${1#--}\" != \"$1\" ]; do shift; done; exec \"$@\"".to_owned()),
        ("apptainer", "while [ \"${1%.sif}\" = \"$1\" ]; do shift; done; shift; exec \"$@\"".to_owned()),
    ];
    for (path, page) in pages() {
        let is_run =
            |block: &&str| !["pip ", "cargo ", "tests/", "target/"].iter().any(|start| block.starts_with(start));
        let commands = blocks(&page, "sh").into_iter().filter(is_run).map(str::to_owned);
        let programs = blocks(&page, "python")
            .into_iter()
            .map(|text| format!("CCLSCOPE_DIR=own python - <<'.'\n{text}.\ncclscope report own\n"));
        let (job, script) = (Job::new(), String::from_iter(commands.chain(programs)));
        for (name, text) in &stand_ins {
            fs::write(job.path(name), format!("#!/bin/sh\n{text}\n")).unwrap();
            fs::set_permissions(job.path(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        symlink(repository("samples"), job.path("samples")).unwrap();
        let mut shell = job.python();
        shell.args(["bash", "-euc", &format!("# {}\nPATH=$PWD:$PATH\n{script}", path.display())]);
        succeed(shell.env_remove("CCLSCOPE_DIR").env_remove("CCLSCOPE_LIB"));
    }
}

#[test]
fn every_option_that_follows_a_command_exists() {
    let mut checked = 0;
    for (path, page) in pages() {
        let quoted = page.split('`').flat_map(str::lines).filter_map(|text| text.strip_prefix("cclscope "));
        for words in quoted.map(|text| text.split(" -- ").next().unwrap().split([' ', '[', ']'])) {
            for option in words.clone().filter(|word| word.starts_with("--")) {
                let help = succeed(&mut cclscope([words.clone().next().unwrap(), "--help"])).stdout;
                assert!(help.contains(option), "{path:?}: {option}");
                checked += 1;
            }
        }
    }
    assert!(checked > 20);
}

#[test]
fn every_link_leads_to_a_page_and_its_heading() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.starts_with("https:")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let text = fs::read(if file.is_empty() { path.clone() } else { path.with_file_name(file) });
            let text = String::from_utf8_lossy(&text.unwrap_or_else(|_| panic!("{path:?}: {target}"))).to_lowercase();
            let is_it = |heading: &str| {
                heading.trim_start_matches('#').trim().replace(' ', "-").replace(['\'', '+', ','], "") == anchor
            };
            assert!(
                anchor.is_empty() || text.lines().filter(|line| line.starts_with('#')).any(is_it),
                "{path:?}: {target}"
            );
        }
    }
}
