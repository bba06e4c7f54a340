//! The page's style and code, which are part of the program.

pub const STYLE: &str = concat!(include_str!("uplot/uPlot.min.css"), include_str!("web/page.css"));

/// uPlot 1.6.32, as its npm package has it.
pub const LIBRARY: &str =
    concat!("/*\n", include_str!("uplot/LICENSE"), "*/\n", include_str!("uplot/uPlot.iife.min.js"));

/// A module comes after those whose constants it uses while it loads.
const MODULES: &[&str] = &[
    include_str!("web/format.js"),
    include_str!("web/dom.js"),
    include_str!("web/theme.js"),
    include_str!("web/terms.js"),
    include_str!("web/selection.js"),
    include_str!("web/job.js"),
    include_str!("web/server.js"),
    include_str!("web/section.js"),
    include_str!("web/surface.js"),
    include_str!("web/bars.js"),
    include_str!("web/chart.js"),
    include_str!("web/grid.js"),
    include_str!("web/lanes.js"),
    include_str!("web/csv.js"),
    include_str!("web/table.js"),
    include_str!("web/heat_cells.js"),
    include_str!("web/selection_bar.js"),
    include_str!("web/views/hang.js"),
    include_str!("web/views/steps.js"),
    include_str!("web/views/path.js"),
    include_str!("web/views/what_if.js"),
    include_str!("web/views/heat.js"),
    include_str!("web/views/schedule.js"),
    include_str!("web/views/bandwidth.js"),
    include_str!("web/views/matrix.js"),
    include_str!("web/views/channels.js"),
    include_str!("web/views/operation.js"),
    include_str!("web/views/timeline.js"),
    include_str!("web/views/tables.js"),
    include_str!("web/views/diff.js"),
    include_str!("web/main.js"),
];

/// All modules as one, so that building needs no bundler. Their top-level names must differ.
pub fn code() -> String {
    let mut code = String::new();
    let mut is_in_import = false;
    for line in MODULES.iter().flat_map(|module| module.lines()) {
        if is_in_import || line.starts_with("import ") {
            is_in_import = !line.ends_with(';');
        } else {
            code += line.strip_prefix("export ").unwrap_or(line);
            code.push('\n');
        }
    }
    code
}
