//! Collectives that are opened to their channels, in the page's compact form.

use super::tables::PageTable;
use crate::analysis::Table;
use crate::analysis::waits::OpenedCollective;
use crate::analysis::waits::rows::CollectivePathRow;
use serde::Serialize;

/// A row takes about 60 bytes. This is room for one collective of the largest size that the analysis gives.
const MOST_ROWS_IN_PAGE: usize = 6000;

#[derive(Serialize)]
pub struct PageCollective<'a> {
    path: &'a CollectivePathRow,
    parts: PageTable,
    parts_left_out: usize,
    spans: PageTable,
    spans_left_out: usize,
}

impl PageCollective<'_> {
    pub fn new(opened: &OpenedCollective) -> PageCollective<'_> {
        let parts = PageTable::of(&Table::new(opened.parts.clone()));
        let spans = PageTable::of(&Table::new(opened.spans.clone()));
        PageCollective {
            path: &opened.path,
            parts_left_out: opened.parts_left_out + parts.left_out(),
            spans_left_out: opened.spans_left_out + spans.left_out(),
            parts,
            spans,
        }
    }
}

/// The first, and as many of the others as a page has room for.
pub fn within_budget(all: &[OpenedCollective]) -> Vec<PageCollective<'_>> {
    let mut kept = Vec::new();
    let mut rows = 0;
    for opened in all {
        rows += opened.parts.len() + opened.spans.len();
        if rows > MOST_ROWS_IN_PAGE && !kept.is_empty() {
            break;
        }
        kept.push(PageCollective::new(opened));
    }
    kept
}
