//! The PTX interpreter: `link` finds symbols, `parse` turns a function into `code`, and `launch` runs it with
//! `warp` for control flow and `lanes` for everything else. `count` and `waits` count what it executes.

mod bulk;
mod code;
mod count;
mod exchange;
mod lanes;
mod launch;
mod link;
mod parse;
mod tokens;
mod waits;
mod warp;

pub use code::Function;
pub use launch::{Arguments, Launch, Shape};
pub use link::Program;
