//! A report, or a comparison of two, as one page with nothing to fetch.
//!
//! The verdict, the findings and the limits of the data are written as HTML, so they need no script. The code in `web/`
//! draws the rest from the JSON that the page carries.

mod assets;
pub mod channels;
mod data;
mod diff;
mod escape;
mod limits;
mod overview;
mod path;
pub mod tables;

pub use data::Live;
pub use diff::{Side, page as diff_page};

use super::worded::Worded;
use escape::escape;
use limits::Limits;

/// The page can't load anything, whatever a name in it holds.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:; \
                      base-uri 'none'; form-action 'none'";
const NO_SCRIPT: &str = "<noscript><p class=\"empty\">The plots and tables need JavaScript. \
                         <code>cclscope report</code> prints the same tables.</p></noscript>";

/// The parts of a page that differ from one to another. All but the title are HTML.
struct Parts {
    title: String,
    badges: String,
    overview: String,
    limits: String,
    data: String,
    is_served: bool,
}

pub fn page(report: &Worded) -> String {
    report_page(report, None)
}

/// The page of `cclscope view`, which may ask its server for more.
pub fn served_page(report: &Worded, live: Live) -> String {
    report_page(report, Some(live))
}

fn report_page(report: &Worded, live: Option<Live>) -> String {
    let limits = Limits::of(report);
    document(&Parts {
        title: report.input_names.clone(),
        badges: limits.badges(""),
        overview: overview::html(report),
        limits: limits.html(),
        data: data::of_report(report, live),
        is_served: live.is_some(),
    })
}

fn document(parts: &Parts) -> String {
    let Parts { badges, overview, limits, data, .. } = parts;
    let title = escape(&parts.title);
    let connections = if parts.is_served { "; connect-src 'self'" } else { "" };
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{POLICY}{connections}"><meta name="referrer" content="no-referrer">
<title>cclscope: {title}</title><link rel="icon" href="data:,">
<style id="style">{style}</style></head>
<body><header><div class="bar"><span class="brand">cclscope</span><h1>{title}</h1>
<div id="badges">{badges}</div><div id="tools"></div></div><div id="selection"></div></header>
<div class="layout"><nav id="contents" aria-label="Sections"></nav><main>
<section id="overview" tabindex="-1">{overview}</section>
<div id="views">{NO_SCRIPT}</div>
<section id="limits" class="card" tabindex="-1"><h2>Limits of this data</h2>{limits}</section>
<div id="appendix"></div><footer>cclscope {version}</footer></main></div>
<script id="data" type="application/json">{data}</script>
<script>{library}</script>
<script id="code" type="module">{code}</script>
</body></html>
"#,
        style = assets::STYLE,
        library = assets::LIBRARY,
        code = assets::code(),
        version = env!("CARGO_PKG_VERSION"),
    )
}
