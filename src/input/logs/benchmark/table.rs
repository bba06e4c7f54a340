//! The text that nccl-tests prints. Its columns differ between releases, tests and flags, so they are taken from the header.
//!
//! A row is printed in three pieces, and NCCL's own lines may come between them.

use super::{Benchmark, Checks, Measurement, TestedDevice, datatype_number, library};
use crate::input::logs::line::without_colours;
use crate::input::logs::process::LineNumber;
use crate::input::text;
use memchr::memmem;

/// The parts of a run's output, in their order. A part that comes out of turn starts the next run.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Section {
    Version,
    Program,
    Settings,
    Devices,
    Rows,
    #[default]
    End,
}

struct Columns {
    /// What a launcher has put before the header, and so before each line.
    prefix: String,
    has_redop: bool,
    has_root: bool,
    /// Out of place and then in place, or only one of them.
    halves: Vec<Half>,
}

/// The places of one placement's columns, counted from the first time.
struct Half {
    time: usize,
    is_host_time: bool,
    algbw: usize,
    busbw: usize,
    check: Option<usize>,
    /// Older releases print the largest error there, which is rarely 0.
    counts_wrong_values: bool,
}

/// A row whose pieces are being gathered.
struct OpenRow {
    /// It has the columns before the first time.
    start: Measurement,
    /// None stands for `N/A`.
    cells: Vec<Option<f64>>,
    is_in_pieces: bool,
}

/// Reads the tables of one file.
#[derive(Default)]
pub struct Tables {
    /// The last is the current one.
    benchmarks: Vec<Benchmark>,
    section: Section,
    columns: Option<Columns>,
    row: Option<OpenRow>,
}

/// Whether the text has the header of a table.
pub fn has_header(bytes: &[u8]) -> bool {
    bytes.split(|byte| matches!(byte, b'\n' | b'\r')).filter(|line| memchr::memchr(b'#', line).is_some()).any(|line| {
        let is_near = memmem::find(line, b"busbw").is_some();
        is_near && text::as_str(line).split_once('#').is_some_and(|(_, names)| Columns::new("", names).is_some())
    })
}

impl Tables {
    pub fn is_in_table(&self) -> bool {
        self.section == Section::Rows
    }

    /// Takes a line that has no message of NCCL's.
    pub fn add_line(&mut self, line: &[u8], number: LineNumber) {
        if let Some(hash) = memchr::memchr(b'#', line) {
            // A job's own lines may have a `#` too, as in `step #7`.
            if !line.get(hash + 1).is_some_and(u8::is_ascii_whitespace) {
                return;
            }
            let line = without_colours(&text::as_str(line));
            if let Some((prefix, comment)) = line.split_once('#') {
                self.add_comment(prefix, comment, number);
            }
        } else if self.is_in_table() {
            self.add_piece(line);
        }
    }

    pub fn finish(mut self) -> Vec<Benchmark> {
        self.close_row();
        self.benchmarks
    }

    /// Returns the run that the section belongs to.
    fn enter(&mut self, section: Section, line: LineNumber) -> &mut Benchmark {
        self.close_row();
        if section <= self.section {
            self.benchmarks.push(Benchmark { line, ..Benchmark::default() });
        }
        self.section = section;
        self.benchmarks.last_mut().expect("every section is before the initial one")
    }

    fn add_comment(&mut self, prefix: &str, comment: &str, line: LineNumber) {
        let words = Vec::from_iter(comment.split_whitespace());
        match words[..] {
            ["nccl-tests" | "rccl-tests", "version", ..] => {
                let code = words.iter().find_map(|word| word.strip_prefix("nccl-library=")?.parse().ok());
                self.enter(Section::Version, line).library = code.map(library);
            }
            ["Collective", "test", "starting:", program] => {
                self.enter(Section::Program, line).program = Some(program.to_owned());
            }
            ["nThread" | "nThreads:" | "nThreads", _, "nGpus" | "nGpus:", ..] => {
                _ = self.enter(Section::Settings, line)
            }
            ["Rank", ..] => self.add_device(&words, line),
            ["Out", "of", "bounds", "values", ":", count, ..] if self.is_in_table() => {
                let benchmark = self.enter(Section::End, line);
                benchmark.is_finished = true;
                benchmark.has_failed = count != "0";
            }
            _ => {
                if let Some(columns) = Columns::new(prefix, comment) {
                    self.enter(Section::Rows, line);
                    self.columns = Some(columns);
                }
            }
        }
    }

    fn add_device(&mut self, words: &[&str], line: LineNumber) {
        let Some(device) = device(words) else { return };
        if self.section != Section::Devices || words[1] == "0" {
            self.enter(Section::Devices, line);
        }
        if let Some(benchmark) = self.benchmarks.last_mut() {
            benchmark.devices.push(device);
        }
    }

    /// Takes text that may be a row or a piece of one.
    pub fn add_piece(&mut self, piece: &[u8]) {
        let Some(columns) = self.columns.as_ref().filter(|_| !piece.is_empty()) else { return };
        let text = without_colours(&text::as_str(piece));
        let words = columns.words_after_prefix(&text);
        let needed_cells = columns.needed_cells();
        if let Some((start, rest)) = columns.start_of_row(&words) {
            self.close_row();
            self.row = Some(OpenRow { start, cells: leading_cells(rest), is_in_pieces: false });
        } else if let Some(row) = &mut self.row {
            row.cells.extend(leading_cells(&words));
            row.is_in_pieces = true;
        }
        if self.row.as_ref().is_some_and(|row| row.cells.len() >= needed_cells) {
            self.close_row();
        }
    }

    fn close_row(&mut self) {
        let (Some(row), Some(columns), Some(benchmark)) = (self.row.take(), &self.columns, self.benchmarks.last_mut())
        else {
            return;
        };
        // Other output may have come between the pieces, and have been taken for cells.
        match columns.measurement(&row).filter(|measured| !row.is_in_pieces || measured.is_consistent()) {
            Some(measurement) => benchmark.rows.push(measurement),
            None => benchmark.damaged_rows += 1,
        }
    }
}

/// Such as `Rank 0 Group 0 Pid 7 on node-a device 0 [0000:1b:00] NVIDIA H100`. Older releases have fewer fields.
fn device(words: &[&str]) -> Option<TestedDevice> {
    let after = |name: &str| words.iter().position(|word| *word == name).map(|at| &words[at + 1..]);
    let number_after = |name: &str| after(name)?.first()?.parse::<u32>().ok();
    number_after("Rank")?;
    let [host, "device", number, bus, model @ ..] = after("on")? else { return None };
    Some(TestedDevice {
        host: (*host).to_owned(),
        pid: number_after("Pid"),
        group: number_after("Group").unwrap_or(0),
        number: number.parse().ok()?,
        bus: Some(bus.trim_matches(['[', ']']).to_owned()),
        model: (!model.is_empty()).then(|| model.join(" ")),
    })
}

fn leading_cells(words: &[&str]) -> Vec<Option<f64>> {
    // Older releases of rccl-tests put an asterisk after a large error.
    let cell =
        |word: &&str| if *word == "N/A" { Some(None) } else { word.trim_end_matches('*').parse().ok().map(Some) };
    words.iter().map_while(cell).collect()
}

impl Columns {
    fn new(prefix: &str, header: &str) -> Option<Columns> {
        let names = Vec::from_iter(header.split_whitespace());
        let start = names.windows(3).position(|names| names == ["size", "count", "type"])?;
        let is_time = |name: &&str| matches!(*name, "time" | "cputime");
        let (leading, figures) = names[start..].split_at(names[start..].iter().position(is_time)?);
        let mut halves = Vec::new();
        let mut time = 0;
        for half in figures.chunk_by(|_, next| !is_time(next)) {
            let place = |name: &str| half.iter().position(|own| *own == name).map(|at| time + at);
            halves.push(Half {
                time,
                is_host_time: half[0] == "cputime",
                algbw: place("algbw")?,
                busbw: place("busbw")?,
                check: place("#wrong").or(place("error")),
                counts_wrong_values: place("#wrong").is_some(),
            });
            time += half.len();
        }
        let prefix = prefix.trim_end().to_owned();
        Some(Columns { prefix, has_redop: leading.contains(&"redop"), has_root: leading.contains(&"root"), halves })
    }

    fn needed_cells(&self) -> usize {
        self.halves.last().map_or(0, Half::end)
    }

    /// A prefix that differs from the header's has as many words, as with a timestamp or another rank's number.
    fn words_after_prefix<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let (text, prefix_words) = match text.strip_prefix(&self.prefix) {
            Some(rest) => (rest, 0),
            None => (text, self.prefix.split_whitespace().count()),
        };
        let words = text.split_whitespace().skip(prefix_words);
        // NCCL's timestamp begins with a bracket, and sticks to the end of a piece.
        words.map(|word| word.split('[').next().unwrap_or(word)).collect()
    }

    /// The columns before the first time, and the words after them.
    fn start_of_row<'a, 'b>(&self, words: &'a [&'b str]) -> Option<(Measurement, &'a [&'b str])> {
        let (at, mut start) = words.windows(3).enumerate().find_map(|(at, three)| Some((at, size_and_type(three)?)))?;
        let mut rest = &words[at + 3..];
        // Some tests leave the reduction blank.
        if self.has_redop
            && let [redop, later @ ..] = rest
            && redop.starts_with(char::is_alphabetic)
        {
            start.reduces = *redop != "none";
            rest = later;
        }
        if self.has_root
            && let [root, later @ ..] = rest
        {
            start.has_root = root.parse::<u32>().is_ok();
            rest = later;
        }
        Some((start, rest))
    }

    fn measurement(&self, row: &OpenRow) -> Option<Measurement> {
        let cell = |place: usize| row.cells.get(place).copied().flatten();
        let figure = |place: usize| cell(place).filter(|value| value.is_finite() && *value >= 0.0);
        // A last cell that is cut short would be another number, so the check after it must be there too.
        let first = self.halves.first().filter(|half| row.cells.len() >= half.end())?;
        let checks = Vec::from_iter(self.halves.iter().map(|half| half.check.and_then(cell)));
        Some(Measurement {
            micros: if first.is_host_time { None } else { Some(figure(first.time)?) },
            algbw: figure(first.algbw)?,
            busbw: figure(first.busbw)?,
            has_wrong_values: first.counts_wrong_values && checks.iter().flatten().any(|&wrong| wrong > 0.0),
            checks: match checks[..] {
                [Some(_), Some(_)] => Checks::Both,
                [Some(_), None] if row.cells.len() >= self.needed_cells() => Checks::OutOfPlace,
                _ => Checks::Unknown,
            },
            ..row.start
        })
    }
}

impl Half {
    /// The place after its last cell that is read.
    fn end(&self) -> usize {
        self.check.unwrap_or(self.busbw) + 1
    }
}

fn size_and_type(three_words: &[&str]) -> Option<Measurement> {
    Some(Measurement {
        bytes: three_words[0].parse().ok()?,
        elements: Some(three_words[1].parse().ok()?),
        datatype: Some(datatype_number(three_words[2])?),
        ..Measurement::default()
    })
}
