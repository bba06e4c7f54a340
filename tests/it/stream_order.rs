//! Each operation's stream and thread, and the waits between streams, from a synthetic capture to Parquet.

use crate::harness::{Job, cclscope, succeed};
use crate::synthetic::{EPOCH, Writer};
use cclscope_capture::streams::{GpuEvent, GpuStream, StreamEvent};
use cclscope_capture::{Call, HostEvent, Op, abi};
use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use std::fs;

const COMM: u32 = 1;
const COMPUTE: GpuStream = GpuStream { ordinal: 0, handle: 0x7f00_0000_1000 };
const COMMUNICATION: GpuStream = GpuStream { ordinal: 0, handle: 0x7f00_0000_2000 };
const PER_THREAD: GpuStream = GpuStream { ordinal: 0, handle: GpuStream::PER_THREAD };

fn writer() -> Writer {
    Writer::new("a", 0, Some(0), "", Some((7, 0, 1)))
}

fn calls_on(stream: GpuStream) -> HostEvent {
    StreamEvent::CallsOn { comm: COMM, stream: Some(stream) }.into()
}

fn record(event: u64, stream: GpuStream) -> HostEvent {
    StreamEvent::Record { event: GpuEvent(event), stream }.into()
}

fn wait(event: u64, stream: GpuStream) -> HostEvent {
    StreamEvent::Wait { event: GpuEvent(event), stream }.into()
}

fn call(writer: &mut Writer, thread: u32, seq: u64) {
    let call = Call { comm: COMM, op: Op(abi::CCLSCOPE_OP_ALL_REDUCE as u8), datatype: 7, seq, bytes: 8, peer: None };
    let time = 100 * (seq as i64 + 1);
    writer.host(thread, time, HostEvent::CallBegin(call)).host(thread, time + 10, HostEvent::CallEnd);
}

fn whole_number(field: &Field) -> Option<i64> {
    match *field {
        Field::Int(number) => Some(number.into()),
        Field::UInt(number) => Some(number.into()),
        Field::Long(number) => Some(number),
        Field::Null => None,
        _ => panic!("{field} is no whole number"),
    }
}

/// These columns of each row of an exported table.
fn exported<const N: usize>(writer: &mut Writer, table: &str, columns: [&str; N]) -> Vec<[Option<i64>; N]> {
    let job = Job::new();
    writer.flush(10_000).save(&job);
    succeed(cclscope(["export", "--parquet", "-o"]).arg(job.path("tables")).arg(job.capture()));
    let file = fs::read_dir(job.path("tables").join(table)).unwrap().next().unwrap().unwrap().path();
    let mut rows = Vec::new();
    for row in SerializedFileReader::try_from(file.as_path()).unwrap() {
        let fields = row.unwrap().into_columns();
        rows.push(columns.map(|column| whole_number(&fields.iter().find(|(name, _)| name == column).unwrap().1)));
    }
    rows
}

#[test]
fn each_operation_has_its_thread_and_its_stream_unless_a_loss_has_hidden_that() {
    let mut writer = writer();
    call(writer.host(1, 90, calls_on(COMMUNICATION)), 1, 0);
    call(&mut writer, 1, 1);
    call(writer.host(2, 290, calls_on(PER_THREAD)), 2, 2);
    call(writer.host(1, 390, calls_on(PER_THREAD)), 1, 3);
    call(writer.host(1, 490, HostEvent::Lost(1)), 1, 4);
    call(writer.host(1, 590, calls_on(COMMUNICATION)), 1, 5);
    let rows = exported(&mut writer, "operations", ["thread", "stream"]);
    assert_eq!(Vec::from_iter(rows.iter().map(|[thread, _]| *thread)), [1, 1, 2, 1, 1, 1].map(Some));
    let streams = Vec::from_iter(rows.iter().map(|[_, stream]| *stream));
    assert_eq!(streams, [Some(0), Some(0), Some(1), Some(2), None, Some(0)]);
}

#[test]
fn a_wait_is_for_the_latest_record_of_its_event_on_any_thread() {
    let mut writer = writer();
    writer.host(1, 100, record(1, COMPUTE)).host(1, 200, wait(1, COMMUNICATION));
    // The second thread is drained before the record that it waits for.
    writer.host(2, 400, wait(1, COMPUTE)).flush(450);
    writer.host(1, 300, record(1, COMMUNICATION)).host(1, 500, record(1, COMMUNICATION));
    // These give no edge: a stream's own event, an event that was never recorded, and a record from before a loss.
    writer.host(1, 600, wait(1, COMMUNICATION)).host(1, 700, wait(2, COMPUTE)).flush(750);
    writer.host(1, 800, HostEvent::Lost(1)).host(1, 900, wait(1, COMPUTE));
    let rows = exported(&mut writer, "stream_waits", ["stream", "awaited_stream", "recorded_ns", "requested_ns"]);
    assert_eq!(rows, [[1, 0, EPOCH + 100, EPOCH + 200].map(Some), [0, 1, EPOCH + 300, EPOCH + 400].map(Some)]);
}
