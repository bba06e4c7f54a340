//! rocprofv3's SQLite database. Its tables change between versions, and its views stay, so this reads the views.

use super::events::{Agent, Events, Grid, Recorded, Stamp};
use crate::input::json::Raw;
use crate::input::parsed::Wanted;
use crate::input::profiled::process::LaunchedAs;
use crate::input::sqlite::{Database, Field};
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use std::path::Path;

pub fn is_rocpd(database: &Database) -> bool {
    database.has("rocpd_kernel_dispatch") || (database.has("kernels") && database.has("regions"))
}

/// `rocpd merge` puts several processes in one database, each under a guid of its own.
struct Processes<'a> {
    path: &'a Path,
    wanted: Wanted,
    all: Vec<Events>,
    by_guid: FxHashMap<Vec<u8>, FxHashMap<Option<u32>, usize>>,
}

impl Processes<'_> {
    fn get(&mut self, guid: Field, pid: Field) -> &mut Events {
        let guid = guid.bytes().unwrap_or_default();
        if let Some(&index) = self.by_guid.get(guid).and_then(|by_pid| by_pid.get(&pid.number())) {
            return &mut self.all[index];
        }
        let index = self.all.len();
        self.by_guid.entry(guid.to_owned()).or_default().insert(pid.number(), index);
        self.all.push(Events::new(self.path, self.wanted));
        self.all[index].process.pid = pid.number();
        &mut self.all[index]
    }

    fn with_guid(&mut self, guid: Field, mut change: impl FnMut(&mut Events)) {
        for &index in self.by_guid.get(guid.bytes().unwrap_or_default()).into_iter().flat_map(FxHashMap::values) {
            change(&mut self.all[index]);
        }
    }
}

pub fn read(path: &Path, wanted: Wanted) -> Result<Recorded> {
    let database = Database::open(path)?;
    ensure!(database.has("kernels"), "it lacks the view `kernels`, which rocprofv3 writes");
    let mut processes = Processes { path, wanted, all: Vec::new(), by_guid: FxHashMap::default() };
    let outcomes = [
        read_kernels(&database, &mut processes),
        read_copies(&database, &mut processes),
        read_calls(&database, &mut processes),
        read_descriptions(&database, &mut processes),
    ];
    let mut recorded = Recorded { warnings: database.journal_warning().into_iter().collect(), ..Recorded::default() };
    for cause in outcomes.into_iter().filter_map(Result::err) {
        recorded.warnings.push(format!("{cause:#}. Its later rows are missing"));
    }
    for events in processes.all {
        recorded.add(events, &path.to_string_lossy());
    }
    Ok(recorded)
}

/// `stack_id` is rocprofv3's own correlation. The column with that name holds the application's.
fn stamp(start: Field, end: Field, stack_id: Field) -> Stamp {
    Stamp { start: start.number(), end: end.number(), correlation: stack_id.number() }
}

fn read_kernels(database: &Database, processes: &mut Processes) -> Result<()> {
    let agent = "agent_abs_index|agent_absolute_index";
    let columns =
        ["guid", "pid", "name", "start", "end", "stack_id", agent, "stream_id|queue_id", "grid_x", "workgroup_x"];
    database.each_row("kernels", columns, |[guid, pid, name, start, end, stack_id, agent, stream, grid, block]| {
        let agent = Agent { number: agent.number(), stream: stream.number() };
        let grid = Grid { threads: grid.number(), threads_in_block: block.number() };
        processes.get(guid, pid).add_kernel(&name.text().unwrap_or_default(), stamp(start, end, stack_id), agent, grid);
    })
}

fn read_copies(database: &Database, processes: &mut Processes) -> Result<()> {
    let source = "src_agent_abs_index|src_agent_absolute_index";
    let target = "dst_agent_abs_index|dst_agent_absolute_index";
    let columns = ["guid", "pid", "name", "start", "end", "stack_id", source, target, "stream_id", "size"];
    database.each_row(
        "memory_copies",
        columns,
        |[guid, pid, name, start, end, stack_id, source, target, stream, size]| {
            let source = Agent { number: source.number(), stream: stream.number() };
            let direction = name.text().unwrap_or_default();
            processes.get(guid, pid).add_copy(
                &direction,
                stamp(start, end, stack_id),
                source,
                target.number(),
                size.number(),
            );
        },
    )
}

fn read_calls(database: &Database, processes: &mut Processes) -> Result<()> {
    let columns = ["guid", "pid", "tid", "category", "name", "start", "end", "stack_id", "extdata"];
    database.each_row("regions", columns, |[guid, pid, thread, domain, name, start, end, stack_id, details]| {
        let domain = domain.text().unwrap_or_default();
        // A range of ROCTx is named after its function, and has its text among the details.
        let details = details.text().filter(|_| domain.starts_with("MARKER"));
        let message = details.as_deref().and_then(|details| Raw(details).member("message")?.text());
        let name = message.or(name.text()).unwrap_or_default();
        processes.get(guid, pid).add_call(&domain, &name, thread.number(), stamp(start, end, stack_id));
    })
}

fn read_descriptions(database: &Database, processes: &mut Processes) -> Result<()> {
    database.each_row("rocpd_info_node", ["guid", "hostname"], |[guid, host]| {
        processes.with_guid(guid, |events| events.process.host = host.text().map(String::from));
    })?;
    database.each_row("rocpd_info_process", ["guid", "pid", "environment"], |[guid, pid, environment]| {
        let environment = environment.text().unwrap_or_default();
        let number_in = |name: &str| Raw(&environment).member(name)?.unquoted().parse().ok();
        processes.get(guid, pid).process.launch = LaunchedAs::from_environment(number_in);
    })?;
    let columns = ["guid", "absolute_index", "type_index", "product_name"];
    database.each_row("rocpd_info_agent", columns, |[guid, number, gpu_index, product]| {
        let Some(number) = number.number() else { return };
        let product = product.text().unwrap_or_default();
        processes.with_guid(guid, |events| events.name_agent(number, gpu_index.number(), &product));
    })
}
