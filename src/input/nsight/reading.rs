//! What the readers of an export's tables share.

use super::session::Session;
use crate::input::parsed::Wanted;
use crate::input::profiled::process::{OnThread, ProfiledProcess};
use crate::input::sqlite::{Database, Field, Lookup};
use crate::model::ThreadId;
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A global id has the thread in its lowest bits, the process in as many more, and then the machine.
const ID_BITS: u32 = 24;
const ID_MASK: i64 = (1 << ID_BITS) - 1;

/// A process, with its machine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessKey(i64);

impl ProcessKey {
    /// From a `globalPid` or a `globalTid`.
    pub fn of(global_id: Field) -> ProcessKey {
        ProcessKey(global_id.number::<i64>().unwrap_or(0) >> ID_BITS)
    }

    pub fn pid(self) -> u32 {
        (self.0 & ID_MASK) as u32
    }
}

pub fn thread_of(global_tid: Field) -> ThreadId {
    ThreadId::new((global_tid.number::<i64>().unwrap_or(0) & ID_MASK) as u32)
}

/// The table of strings may hold the job's whole output, so each string is looked up when it is first needed.
pub struct Strings<'a> {
    lookup: Lookup<'a>,
    known: FxHashMap<i64, Option<Arc<str>>>,
}

impl Strings<'_> {
    pub fn get(&mut self, id: Option<i64>) -> Option<&Arc<str>> {
        let id = id?;
        self.known.entry(id).or_insert_with(|| self.lookup.text(id).map(Arc::from)).as_ref()
    }
}

/// An export while it is being read.
pub struct Reading<'a> {
    pub database: &'a Database,
    pub session: Session,
    pub wanted: Wanted,
    pub strings: Strings<'a>,
    pub processes: BTreeMap<ProcessKey, ProfiledProcess>,
    /// How many kernels and copies have impossible times.
    pub untimed_work: usize,
    pub warnings: Vec<String>,
}

impl Reading<'_> {
    pub fn new(database: &Database, wanted: Wanted) -> Reading<'_> {
        let lookup = database.lookup("SELECT value FROM StringIds WHERE id = ?");
        Reading {
            database,
            session: Session::default(),
            wanted,
            strings: Strings { lookup, known: FxHashMap::default() },
            processes: BTreeMap::new(),
            untimed_work: 0,
            warnings: database.journal_warning().into_iter().collect(),
        }
    }

    pub fn process(&mut self, key: ProcessKey) -> &mut ProfiledProcess {
        self.processes.entry(key).or_default()
    }

    pub fn place(&self, start: Field, end: Field, global_tid: Field) -> Option<OnThread> {
        Some(OnThread { thread: thread_of(global_tid), interval: self.session.interval(start, end)? })
    }

    /// The rows before a table's damage are kept, and the other tables are still read.
    pub fn go_on_after(&mut self, outcome: Result<()>) {
        if let Err(cause) = outcome {
            self.warnings.push(format!("{cause:#}. Its later rows are missing"));
        }
    }
}
