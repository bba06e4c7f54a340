//! What an input can show. An analysis asks this, and never which tool made the input.

/// The default shows the least: finished operations, of which some may be missing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shows {
    /// It has every operation of the time that it covers, so a rank that lacks one is worth a warning. A sampled log
    /// and a ring of the latest calls don't.
    pub every_operation: bool,
    /// It has the operations that were called and had not ended, so it can show a hang.
    pub pending_operations: bool,
    /// Its tool waits for the device before it writes anything, so a job that hangs leaves no such input.
    pub waits_for_device: bool,
    /// It follows each process from its start, and says until when that was alive. So its first operation is the job's
    /// first, and a rank without `last_alive` was not being recorded all the time.
    pub lifetimes: bool,
    /// It has every call, and GPU times for only those that were timed.
    pub untimed_calls: bool,
    /// It has only the moment at which each call began, so a rank's wait inside a call can't be told from its work.
    pub instant_calls: bool,
    /// Its operations are among its spans. Otherwise a timeline draws them from the job.
    pub operation_spans: bool,
    /// Its communicators are whole axes of a mesh, each of which stands for several groups of devices. Their times
    /// can't be compared as those of two communicators.
    pub mesh_axes: bool,
    /// It says how each communicator was set up, and may have none of their operations.
    pub comm_setup: bool,
}

impl Shows {
    /// For a constant, which can't call `default`.
    pub const LEAST: Shows = Shows {
        every_operation: false,
        pending_operations: false,
        waits_for_device: false,
        lifetimes: false,
        untimed_calls: false,
        instant_calls: false,
        operation_spans: false,
        mesh_axes: false,
        comm_setup: false,
    };
}
