//! A report as one page, with no script and nothing to fetch.

mod plots;
mod svg;

use crate::analysis::Report;
use crate::analysis::table::Table;

/// These keep the page small for a job of any size.
const MOST_ROWS: usize = 300;
const MOST_LINES: usize = 50;

fn escape(text: &str) -> String {
    let plain = |c: char| match c {
        '&' | '<' | '>' | '"' | '\'' => format!("&#{};", c as u32),
        c if c.is_control() => c.escape_default().to_string(),
        c => c.to_string(),
    };
    text.chars().map(plain).collect()
}

fn paragraphs<'a>(class: &str, lines: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more =
        lines.len().checked_sub(MOST_LINES + 1).map(|more| format!("And {} more, which the JSON has.", more + 1));
    lines
        .take(MOST_LINES)
        .cloned()
        .chain(more)
        .map(|line| format!("<p class=\"{class}\">{}</p>\n", escape(&line)))
        .collect()
}

fn table(table: &Table) -> String {
    let class =
        |column: usize| if table.rows.iter().any(|row| row[column].is_number()) { " class=\"number\"" } else { "" };
    let columns: Vec<_> = super::known_columns(table).into_iter().map(|column| (column, class(column))).collect();
    let head: String =
        columns.iter().map(|&(column, class)| format!("<th{class}>{}</th>", table.columns[column])).collect();
    let row = |row: &Vec<serde_json::Value>| {
        let cells: String = columns
            .iter()
            .map(|&(column, class)| format!("<td{class}>{}</td>", escape(&super::short(&row[column]))))
            .collect();
        format!("<tr>{cells}</tr>\n")
    };
    let (body, count): (String, _) = (table.rows.iter().take(MOST_ROWS).map(row).collect(), table.rows.len());
    let cut = if count > MOST_ROWS {
        format!(
            "<p class=\"note\">The first {MOST_ROWS} of {count} rows. The JSON, the CSV and the workbook have all.</p>"
        )
    } else {
        String::new()
    };
    format!(
        "<h2>{}</h2>\n<div class=\"scroll\"><table id=\"{}\"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>{cut}\n",
        escape(table.title),
        table.key
    )
}

pub fn page(report: &Report) -> String {
    let lost = Vec::from_iter((report.lost_events > 0).then(|| format!("{} events were lost.", report.lost_events)));
    [
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>cclscope report</title><style>\n",
        include_str!("page.css"),
        "</style></head><body>\n<h1>cclscope report</h1>\n",
        &paragraphs("finding", report.findings.iter().map(|finding| &finding.text)),
        &paragraphs("summary", report.summary.iter()),
        &paragraphs("warning", lost.iter()),
        &paragraphs("warning", report.warnings.iter()),
        &paragraphs("note", report.notes.iter()),
        &format!("<div class=\"plots\">\n{}</div>\n", plots::all(report)),
        &report.tables.iter().filter(|table| !table.rows.is_empty()).map(table).collect::<String>(),
        "</body></html>\n",
    ]
    .concat()
}
