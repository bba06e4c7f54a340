//! The tables of a page. A long one is cut, and keeps its extremes and the rows of the ranks that have findings.

use crate::analysis::table::{Cell, ColumnType, Row, Table};
use crate::export::worded::Worded;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeSet;

/// All tables of a page together, and one that a served page asks for.
const MOST_BYTES: usize = 1_200_000;
/// A browser sorts and filters so many rows at once.
const MOST_ROWS: usize = 12_000;
/// A cut table keeps so many rows from each end of each measured column, and so many of each kind of notable row.
const EXTREMES: usize = 8;
const MOST_NOTABLE_ROWS: usize = 200;
/// A finding about more ranks than these singles out none.
const MOST_SUSPECTS_OF_FINDING: usize = 16;
/// The integer columns that hold a rank.
const RANK_COLUMNS: [&str; 6] = ["rank", "last_rank", "from", "to", "peer", "waiter"];
/// Its ranks are those of a communicator, and not the job's.
const COMM_RANKS_COLUMN: &str = "peers";

#[derive(Serialize)]
pub struct PageTable {
    key: &'static str,
    title: &'static str,
    description: &'static str,
    columns: Vec<PageColumn>,
    /// How many rows it has before the cut.
    total: usize,
    rows: Vec<Box<RawValue>>,
}

#[derive(Serialize)]
struct PageColumn {
    name: &'static str,
    r#type: &'static str,
    description: &'static str,
}

/// A cell, with a list of ranks as its runs.
#[derive(Serialize)]
#[serde(untagged)]
enum PageCell<'a> {
    Plain(Cell<'a>),
    Runs(String),
}

/// What the user has selected. It applies to the tables that have a column for it.
#[derive(Default, Deserialize)]
pub struct RowFilter {
    rank: Option<u32>,
    step: Option<u64>,
    comm: Option<String>,
}

/// Ranks in ascending order, such as `0-3,7`.
pub fn runs(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|a, b| a.wrapping_add(1) == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}

/// The ranks that the findings single out.
pub fn suspects(report: &Worded) -> BTreeSet<u32> {
    let pointed = report.findings.iter().filter(|finding| finding.ranks.len() <= MOST_SUSPECTS_OF_FINDING);
    pointed.flat_map(|finding| &finding.ranks).copied().collect()
}

/// The short tables take what they need, and the long ones share the rest.
pub fn within_budget(tables: &[Table], suspects: &BTreeSet<u32>) -> Vec<PageTable> {
    let mut shortest_first = Vec::from_iter(tables.iter().enumerate());
    shortest_first.sort_by_key(|(_, table)| table.len() * table.columns().len());
    let mut bytes_left = MOST_BYTES;
    let mut done = Vec::new();
    for (place, table) in shortest_first {
        let cut = PageTable::new(table, table.rows().collect(), suspects, bytes_left / (tables.len() - done.len()));
        bytes_left = bytes_left.saturating_sub(cut.rows.iter().map(|row| row.get().len()).sum());
        done.push((place, cut));
    }
    done.sort_by_key(|&(place, _)| place);
    done.into_iter().map(|(_, table)| table).collect()
}

/// The rows that match a selection.
pub fn selected(table: &Table, filter: &RowFilter, suspects: &BTreeSet<u32>) -> PageTable {
    let ranks = RankColumns::of(table);
    let step = table.columns().iter().position(|column| column.name == "step").zip(filter.step);
    let comm = table.columns().iter().position(|column| column.name == "comm").zip(filter.comm.as_deref());
    let matches = |row: &Row| {
        filter.rank.is_none_or(|rank| ranks.0.is_empty() || ranks.any(*row, |own| own == rank))
            && step.is_none_or(|(column, step)| row.cell(column) == Cell::Integer(step))
            && comm.is_none_or(|(column, comm)| row.cell(column) == Cell::Text(comm))
    };
    PageTable::new(table, table.rows().filter(matches).collect(), suspects, MOST_BYTES)
}

fn type_name(name: &str, column_type: ColumnType) -> &'static str {
    match column_type {
        ColumnType::Integer if RANK_COLUMNS.contains(&name) => "rank",
        ColumnType::Integer => "integer",
        ColumnType::Float => "float",
        ColumnType::Text => "text",
        ColumnType::Bool => "bool",
        ColumnType::Ranks => "ranks",
        ColumnType::Texts => "texts",
    }
}

struct RankColumns(Vec<usize>);

impl RankColumns {
    fn of(table: &Table) -> RankColumns {
        let columns = table.columns().iter().enumerate().filter(|(_, column)| column.name != COMM_RANKS_COLUMN);
        let with_ranks =
            columns.filter(|(_, column)| matches!(type_name(column.name, column.column_type), "rank" | "ranks"));
        RankColumns(with_ranks.map(|(index, _)| index).collect())
    }

    fn any(&self, row: Row, is_wanted: impl Fn(u32) -> bool) -> bool {
        self.0.iter().any(|&column| match row.cell(column) {
            Cell::Integer(rank) => is_wanted(rank as u32),
            Cell::Ranks(ranks) => ranks.iter().any(|&rank| is_wanted(rank)),
            _ => false,
        })
    }
}

impl PageTable {
    /// A table by itself.
    pub fn of(table: &Table) -> PageTable {
        PageTable::new(table, table.rows().collect(), &BTreeSet::new(), MOST_BYTES)
    }

    pub fn left_out(&self) -> usize {
        self.total - self.rows.len()
    }

    fn new(table: &Table, rows: Vec<Row>, suspects: &BTreeSet<u32>, most_bytes: usize) -> PageTable {
        let mut seen = BTreeSet::new();
        let mut kept = Vec::new();
        let mut bytes = 0;
        let in_order = notable(table, &rows, suspects).into_iter().chain(0..rows.len());
        for index in in_order.filter(|&index| seen.insert(index)).take(MOST_ROWS) {
            let row = written(rows[index]);
            bytes += row.get().len();
            if bytes > most_bytes && !kept.is_empty() {
                break;
            }
            kept.push((index, row));
        }
        kept.sort_by_key(|&(index, _)| index);
        let columns = table.columns().iter().map(|column| PageColumn {
            name: column.name,
            r#type: type_name(column.name, column.column_type),
            description: column.description,
        });
        PageTable {
            key: table.key(),
            title: table.title(),
            description: table.description(),
            columns: columns.collect(),
            total: rows.len(),
            rows: kept.into_iter().map(|(_, row)| row).collect(),
        }
    }
}

fn written(row: Row) -> Box<RawValue> {
    let cells = row
        .cells()
        .map(|cell| if let Cell::Ranks(ranks) = cell { PageCell::Runs(runs(ranks)) } else { PageCell::Plain(cell) });
    to_raw_value(&Vec::from_iter(cells)).expect("cells are plain values")
}

/// The indices of the rows that a cut must keep.
fn notable(table: &Table, rows: &[Row], suspects: &BTreeSet<u32>) -> Vec<usize> {
    let mut notable = Vec::new();
    for (column, _) in table.columns().iter().enumerate().filter(|(_, column)| column.column_type == ColumnType::Float)
    {
        notable.extend(extremes(rows, column));
    }
    for (column, _) in table.columns().iter().enumerate().filter(|(_, column)| column.column_type == ColumnType::Bool) {
        let flagged = (0..rows.len()).filter(|&index| rows[index].cell(column) == Cell::Bool(true));
        notable.extend(flagged.take(MOST_NOTABLE_ROWS));
    }
    let ranks = RankColumns::of(table);
    let of_suspects = (0..rows.len()).filter(|&index| ranks.any(rows[index], |rank| suspects.contains(&rank)));
    notable.extend(of_suspects.take(MOST_NOTABLE_ROWS));
    notable
}

fn extremes(rows: &[Row], column: usize) -> Vec<usize> {
    let mut known =
        Vec::from_iter(rows.iter().enumerate().filter_map(|(index, row)| Some((row.cell(column).number()?, index))));
    if known.len() > 2 * EXTREMES {
        known.select_nth_unstable_by(EXTREMES, |a, b| a.0.total_cmp(&b.0));
        known[EXTREMES..].select_nth_unstable_by(EXTREMES - 1, |a, b| b.0.total_cmp(&a.0));
        known.truncate(2 * EXTREMES);
    }
    known.into_iter().map(|(_, index)| index).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::table::table;
    use crate::model::Rank;

    table! {
        /// For this test.
        #[table(key = "example", title = "An example")]
        pub struct ExampleRow {
            /// Who it is.
            pub rank: Rank,
            /// How long it took.
            pub time_us: f64,
        }
    }

    #[test]
    fn a_cut_table_keeps_its_extremes_and_the_suspects_rows_and_says_how_long_it_was() {
        let mut rows = Vec::from_iter((0..50_000).map(|rank| ExampleRow { rank: Rank(rank), time_us: 5.0 }));
        rows[40_000].time_us = 9.0;
        rows[45_000].time_us = 1.0;
        let tables = [Table::new(rows)];
        let cut = within_budget(&tables, &BTreeSet::from([30_000])).remove(0);
        assert_eq!((cut.total, cut.rows.len()), (50_000, MOST_ROWS));
        for wanted in ["[0,5.0]", "[30000,5.0]", "[40000,9.0]", "[45000,1.0]"] {
            assert!(cut.rows.iter().any(|row| row.get() == wanted), "{wanted}");
        }
    }
}
