//! Shows that long work goes on, where no bar can say how far it is.

use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(120);

/// Shows a spinner while the work runs, if stderr is a terminal.
pub fn during<T>(activity: &'static str, work: impl FnOnce() -> T) -> T {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("the template is valid");
    let spinner = ProgressBar::new_spinner().with_style(style).with_message(activity);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(TICK);
    }
    let outcome = work();
    spinner.finish_and_clear();
    outcome
}
