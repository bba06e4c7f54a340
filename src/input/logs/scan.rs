//! Reads the files line by line, and gives each message to its process and all other text to the reader of tables.

use super::benchmark::{self, Benchmark, Tables};
use super::line::{self, Prefix, PrefixFinder, Severity};
use super::message::{self, Message};
use super::process::{LineNumber, LoggedProcess};
use super::splices;
use crate::input::text;
use crate::input::warnings::{cant_read, left_out};
use anyhow::Result;
use memchr::memmem::{self, Finder};
use rustc_hash::FxHashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// All that the files hold, of all runs.
#[derive(Default)]
pub struct Scanned {
    /// In order of their first lines.
    pub processes: Vec<LoggedProcess>,
    pub benchmarks: Vec<Benchmark>,
    /// The lines that show that messages were torn, in order.
    pub torn_lines: Vec<LineNumber>,
    /// The lines that Ray printed in place of several, in order.
    pub deduplicated_lines: Vec<LineNumber>,
    pub warnings: Vec<String>,
    /// For each file of which nothing could be read, its name and the cause.
    pub unreadable: Vec<String>,
}

pub fn scan(files: &[PathBuf]) -> Scanned {
    let mut scanner = Scanner::new();
    let mut tears_by_file = Vec::new();
    for (index, path) in files.iter().enumerate() {
        scanner.file = index;
        let earlier_tears = scanner.scanned.torn_lines.len();
        if let Err(cause) = scanner.add_file(path) {
            scanner.scanned.unreadable.push(format!("{}: {cause:#}", cant_read(path)));
        }
        tears_by_file.push((scanner.scanned.torn_lines.len() - earlier_tears) as u64);
    }
    let mut scanned = scanner.scanned;
    splices::remove(&mut scanned.processes, &tears_by_file, &scanner.lines_by_transport);
    scanned.warnings.extend(scanned.unreadable.iter().map(|cause| left_out(cause)));
    scanned
}

/// The latest process with a host and a pid.
#[derive(Clone, Copy)]
struct KnownProcess {
    index: usize,
    /// By how many lines this spelling of the host leads the others.
    lead: u64,
}

struct Scanner {
    scanned: Scanned,
    tables: Tables,
    file: usize,
    line: LineNumber,
    by_pid_and_host: FxHashMap<u32, FxHashMap<Box<[u8]>, KnownProcess>>,
    latest_process: Option<usize>,
    lines_by_transport: FxHashMap<String, u64>,
    prefixes: PrefixFinder,
    /// Finds the end of a call's message whose start is lost.
    call_ends: Finder<'static>,
    versions: Finder<'static>,
}

impl Scanner {
    fn new() -> Scanner {
        Scanner {
            scanned: Scanned::default(),
            tables: Tables::default(),
            file: 0,
            line: 0,
            by_pid_and_host: FxHashMap::default(),
            latest_process: None,
            lines_by_transport: FxHashMap::default(),
            prefixes: PrefixFinder::new(),
            call_ends: Finder::new("[nranks="),
            versions: Finder::new("CCL version "),
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let mut reader = text::stream(path)?;
        self.line += 1;
        self.latest_process = None;
        if benchmark::may_be_json(reader.fill_buf()?) {
            let found = benchmark::from_json(&text::read(path, None)?.bytes)?;
            self.scanned.benchmarks.extend(found.into_iter().map(|each| Benchmark {
                file: self.file,
                line: self.line,
                ..each
            }));
            return Ok(());
        }
        let outcome = line::for_each(&mut reader, |bytes| self.add_line(&line::as_printed(bytes)));
        let tables = std::mem::take(&mut self.tables).finish();
        self.scanned.benchmarks.extend(tables.into_iter().map(|each| Benchmark { file: self.file, ..each }));

        // Nothing follows a last line that is cut short, so it doesn't shift any call.
        let ends_in_message = self.scanned.torn_lines.pop_if(|&mut torn| torn == self.line).is_some();
        let damage = match outcome {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => format!("only its start can be read: {error}"),
            Ok(()) if !ends_in_message => return Ok(()),
            _ => "it is cut short".to_owned(),
        };
        self.scanned.warnings.push(format!("{}: {damage}", path.display()));
        Ok(())
    }

    fn add_line(&mut self, line: &[u8]) {
        self.line += 1;
        let Some(mut prefix) = self.prefixes.find(line, 0) else {
            self.add_other_text(line);
            self.tables.add_line(line, self.line);
            return;
        };
        if matches!(line.last(), Some(b']' | b'm')) && memmem::find(line, b"[repeated ").is_some() {
            self.scanned.deduplicated_lines.push(self.line);
        }
        self.add_text_before(line, &prefix);
        while let Some(next) = self.prefixes.find(line, prefix.message_start) {
            self.mark_torn();
            self.add_message(&line[..next.host.start], &prefix);
            prefix = next;
        }
        self.add_message(line, &prefix);
    }

    fn mark_torn(&mut self) {
        if self.scanned.torn_lines.last() != Some(&self.line) {
            self.scanned.torn_lines.push(self.line);
        }
    }

    /// This is a launcher's prefix, or output that had no line end.
    fn add_text_before(&mut self, line: &[u8], prefix: &Prefix) {
        if self.tables.is_in_table() && !self.starts_with_known_host(line, prefix) {
            let word = &line[prefix.host.clone()];
            let hosts = self.by_pid_and_host.get(&prefix.pid).into_iter().flat_map(|hosts| hosts.keys());
            let host_length = hosts.filter(|host| word.ends_with(host)).map(|host| host.len()).max();
            self.tables.add_piece(&line[..prefix.host.end - host_length.unwrap_or(word.len())]);
        }
        if self.call_ends.find(&line[..prefix.host.start]).is_some() {
            self.mark_torn();
        }
    }

    fn starts_with_known_host(&self, line: &[u8], prefix: &Prefix) -> bool {
        let hosts = self.by_pid_and_host.get(&prefix.pid);
        hosts.is_some_and(|hosts| hosts.contains_key(&line[..prefix.host.end]))
    }

    fn add_other_text(&mut self, text: &[u8]) {
        if self.call_ends.find(text).is_some() {
            self.mark_torn();
        }
        // Before NCCL 2.22 the version has no prefix, and follows the process's first messages.
        if let Some(at @ 1..) = self.versions.find(text)
            && let Some(library) = message::version(&text::as_str(&text[at - 1..]))
            && let Some(process) = self.latest_process
        {
            self.scanned.processes[process].library.get_or_insert(library);
        }
    }

    /// The message lasts to the end of `line`.
    fn add_message(&mut self, line: &[u8], prefix: &Prefix) {
        let text = text::as_str(&line[prefix.message_start..]);
        let message = if prefix.severity == Severity::Info { message::parse(&text) } else { Message::Other };
        // Ray holds such a line back for seconds, and by then its process has gone on.
        if message.is_start() && self.scanned.deduplicated_lines.last() == Some(&self.line) {
            return;
        }
        match &message {
            Message::Torn => self.mark_torn(),
            Message::Connection(connection) => {
                *self.lines_by_transport.entry(connection.transport.to_owned()).or_default() += 1
            }
            _ => {}
        }
        let index = self.process_of(&line[prefix.host.clone()], prefix.pid, &message);
        self.latest_process = Some(index);
        let process = &mut self.scanned.processes[index];
        process.enter_line(self.line);
        if prefix.severity == Severity::Info && matches!(message, Message::Startup | Message::Other) {
            process.add_setup(prefix.thread, &text);
        }
        match prefix.severity {
            Severity::Info => process.add(prefix, message),
            Severity::Warn => process.warnings.add(&text, self.line),
        }
    }

    fn process_of(&mut self, host: &[u8], pid: u32, message: &Message) -> usize {
        if let Some(known) = self.by_pid_and_host.get_mut(&pid).and_then(|hosts| hosts.get_mut(host)) {
            known.lead += 1;
            if !self.scanned.processes[known.index].is_replaced_by(message) {
                return known.index;
            }
        } else if !matches!(message, Message::Startup | Message::Version(_))
            && let Some(index) = self.misspelt_process(host, pid)
        {
            return index;
        }
        let index = self.scanned.processes.len();
        self.scanned.processes.push(LoggedProcess::new(text::as_str(host).into_owned(), pid, self.file, self.line));
        self.by_pid_and_host.entry(pid).or_default().insert(host.into(), KnownProcess { index, lead: 1 });
        index
    }

    /// Other output may stick to the front of a host's name, and a tear may take its start. The process keeps the spelling
    /// that most of its lines have.
    fn misspelt_process(&mut self, word: &[u8], pid: u32) -> Option<usize> {
        let hosts = self.by_pid_and_host.get_mut(&pid)?;
        let alike = hosts.keys().filter(|host| word.ends_with(host) || host.ends_with(word));
        let mut host = alike.max_by_key(|host| host.len().min(word.len()))?.clone();
        let mut known = hosts.remove(&host)?;
        if known.lead == 0 {
            host = word.into();
            self.scanned.processes[known.index].host = text::as_str(word).into_owned();
        }
        known.lead = known.lead.saturating_sub(1);
        hosts.insert(host, known);
        // A row of nccl-tests is printed in pieces, and tears nothing.
        if !self.tables.is_in_table() {
            self.mark_torn();
        }
        Some(known.index)
    }
}
