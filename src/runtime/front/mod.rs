//! All that the job calls. The runtime learns of a library's work from its probes, through `api`, or else through
//! `interposers` and `plugin_tables`.
//!
//! Those three hold the exported symbols, and find the process's one `runtime`. That holds the state which they work
//! on: the recording, the `plugin`'s contexts, and the communicators in the `watchlist`.

mod api;
mod description;
mod interposers;
mod plugin;
mod plugin_tables;
mod preload;
mod runtime;
mod teams;
mod watchlist;
