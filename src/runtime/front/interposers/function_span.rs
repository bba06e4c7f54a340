//! The spans of the library's functions that are no operations.

use crate::base::Base;
use crate::front::runtime;
use crate::front::watchlist::Status;
use cclscope_capture::abi;
use cclscope_capture::stock::{Function, StockEvent};

/// Runs `real` in a span of the thread's, if there is a recording that wants one.
pub fn in_span(function: Function, base: Option<&Base>, real: impl FnOnce() -> Status) -> Status {
    let Some(base) = base.filter(|base| base.control.is_on() && base.wants(abi::CCLSCOPE_EVENTS_CALL)) else {
        return real();
    };
    record(base, StockEvent::FunctionBegin(function));
    let status = real();
    record(base, StockEvent::FunctionEnd);
    status
}

fn record(base: &Base, event: StockEvent) {
    if base.is_recording() {
        runtime::notify(|runtime| runtime.base().record_stock(event));
    }
}
