//! A report as one page, with no script and nothing to fetch.

mod bandwidth;
mod breakdown;
mod escape;
mod matrix;
mod skew;
mod svg;

use super::cells;
use super::worded::Worded;
use super::wording::Finding;
use crate::analysis::table::{Column, Table};
use escape::escape;

/// These keep the page small for a job of any size.
const MOST_ROWS: usize = 300;
const MOST_PARAGRAPHS: usize = 50;

const HEAD: &str = concat!(
    "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">",
    "<meta name=\"viewport\" content=\"width=device-width\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
    "<title>cclscope report</title><style>\n",
    include_str!("page.css"),
    "</style></head>",
);

pub fn page(report: &Worded) -> String {
    let mut page = format!("{HEAD}<body>\n<h1>cclscope report</h1>\n");
    page += &paragraphs("finding", Vec::from_iter(report.findings.iter().map(finding)).iter());
    page += &paragraphs("summary", report.summary.iter());
    page += &paragraphs("warning", Vec::from_iter(report.unchecked()).iter());
    page += &paragraphs("warning", report.losses().iter());
    page += &paragraphs("warning", report.warnings.iter());
    page += &paragraphs("note", report.notes.iter());
    page += &format!("<div class=\"plots\">\n{}</div>\n", plots(report));
    for each in report.tables.iter().filter(|each| !each.is_empty()) {
        page += &table(each);
    }
    page + "</body></html>\n"
}

/// A finding's text, with its evidence and its advice on lines of their own.
fn finding(finding: &Finding) -> String {
    let mut text = finding.text.clone();
    for (label, sentences) in finding.details() {
        text += &format!("\n{label}: {sentences}");
    }
    text
}

/// A plot whose data the input lacks is left out.
fn plots(report: &Worded) -> String {
    let plots = [
        bandwidth::plot(report.rows()),
        skew::plot(&report.skews),
        matrix::plot(report.rows()),
        breakdown::plot(report.rows()),
    ];
    plots.into_iter().flatten().collect()
}

fn paragraph(class: &str, text: &str) -> String {
    format!("<p class=\"{class}\">{}</p>\n", escape(text))
}

fn paragraphs<'a>(class: &str, texts: impl ExactSizeIterator<Item = &'a String>) -> String {
    let left_out = texts.len().saturating_sub(MOST_PARAGRAPHS);
    let mut html: String = texts.take(MOST_PARAGRAPHS).map(|text| paragraph(class, text)).collect();
    if left_out > 0 {
        html += &paragraph(class, &format!("And {left_out} more, which the JSON has."));
    }
    html
}

fn table_cell(tag: &str, column: Column, text: &str) -> String {
    let class = if cells::has_numbers(column) { " class=\"number\"" } else { "" };
    format!("<{tag}{class}>{}</{tag}>", escape(text))
}

fn table(table: &Table) -> String {
    let columns = table.columns();
    let known = cells::known_columns(table);
    let mut html = format!("<h2>{}</h2>\n", escape(table.title()));
    html += &format!("<div class=\"scroll\"><table id=\"{}\"><thead><tr>", table.key());
    for &index in &known {
        html += &table_cell("th", columns[index], columns[index].name);
    }
    html += "</tr></thead><tbody>\n";
    for row in table.rows().take(MOST_ROWS) {
        html += "<tr>";
        for &index in &known {
            html += &table_cell("td", columns[index], &cells::short(row.cell(index)));
        }
        html += "</tr>\n";
    }
    html += "</tbody></table></div>";
    if table.len() > MOST_ROWS {
        html += &format!(
            "<p class=\"note\">The first {MOST_ROWS} of {} rows. The JSON, the CSV and the workbook have all.</p>",
            table.len()
        );
    }
    html + "\n"
}
