//! The output that the manual shows is what the commands print. `CCLSCOPE_TEST_BLESS=1` writes it anew.
//!
//! In a `console` block, each line that begins with `$ ` is run on a terminal, beside the examples. Its output follows
//! it. A last line of `...` stands for the rest. A `text` block after `<!-- from: cclscope ARGUMENTS -->` is a part of
//! what that command prints in the checkout.

use crate::harness::{Job, cclscope, repository, run, succeed};
use crate::manual::pages;
use crate::terminal::on_screen;

const CONSOLE: &str = "```console\n";
const END: &str = "```";
const REST: &str = "...";

/// A block with its commands' output of today.
fn current(block: &str, job: &Job) -> String {
    let mut text = String::new();
    for part in format!("\n{block}").split("\n$ ").skip(1) {
        let (line, shown) = part.split_once('\n').unwrap_or((part, ""));
        let mut command = cclscope(line.strip_prefix("cclscope ").expect("only cclscope is run").split(' '));
        command.current_dir(job.path(""));
        let output = on_screen(command);
        let is_cut = shown.lines().last() == Some(REST);
        let kept = output.lines().take(if is_cut { shown.lines().count() - 1 } else { usize::MAX });
        text += &format!("$ {line}\n");
        text.extend(kept.chain(is_cut.then_some(REST)).map(|line| format!("{line}\n")));
    }
    text
}

#[test]
fn every_session_shows_todays_output() {
    let job = Job::new();
    succeed(cclscope(["demo", "--examples", "-o", "examples"]).current_dir(job.path("")));
    let mut blocks = 0;
    for (path, page) in pages() {
        let mut parts = page.split(CONSOLE);
        let mut renewed = parts.next().unwrap().to_owned();
        for (block, after) in parts.map(|part| part.split_once(END).unwrap()) {
            renewed += &format!("{CONSOLE}{}{END}{after}", current(block, &job));
            blocks += 1;
        }
        if std::env::var_os("CCLSCOPE_TEST_BLESS").is_some() {
            std::fs::write(&path, renewed).unwrap();
        } else {
            let difference = similar::TextDiff::from_lines(&page, &renewed).unified_diff().to_string();
            assert!(page == renewed, "{} is out of date:\n{difference}", path.display());
        }
    }
    assert!(blocks >= 6);
}

#[test]
fn every_excerpt_is_from_todays_output() {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let mut checked = 0;
    let mut outdated = String::new();
    for (path, page) in pages() {
        for rest in page.split("<!-- from: cclscope ").skip(1) {
            let (arguments, rest) = rest.split_once(" -->\n```text\n").unwrap();
            let excerpt = rest.split(END).next().unwrap();
            let output = run(cclscope(arguments.split(' ')).current_dir(repository(""))).stdout;
            if !words(&output).contains(&words(excerpt)) {
                let start = Vec::from_iter(output.lines().take(12)).join("\n");
                outdated += &format!("\n{}:\n{excerpt}cclscope {arguments}:\n{start}\n", path.display());
            }
            checked += 1;
        }
    }
    assert!(checked > 10 && outdated.is_empty(), "{outdated}");
}
