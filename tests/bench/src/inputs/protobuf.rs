//! Writes XLA's `xplane.pb`. The integration tests use this file too.

use std::collections::BTreeMap;

/// A protobuf message, field by field.
#[derive(Clone, Default)]
pub struct Proto(pub Vec<u8>);

impl Proto {
    fn varint(mut self, mut number: u64) -> Proto {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    pub fn number(self, field: u64, number: u64) -> Proto {
        self.varint(field << 3).varint(number)
    }

    pub fn numbers(self, field: u64, numbers: impl IntoIterator<Item = u64>) -> Proto {
        self.bytes(field, numbers.into_iter().fold(Proto::default(), Proto::varint))
    }

    pub fn bytes(self, field: u64, bytes: impl AsRef<[u8]>) -> Proto {
        let mut message = self.varint(field << 3 | 2).varint(bytes.as_ref().len() as u64);
        message.0.extend_from_slice(bytes.as_ref());
        message
    }

    pub fn repeated(self, field: u64, messages: impl IntoIterator<Item = Proto>) -> Proto {
        messages.into_iter().fold(self, |outer, message| outer.bytes(field, message))
    }
}

impl AsRef<[u8]> for Proto {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn proto() -> Proto {
    Proto::default()
}

#[derive(Clone, Copy)]
pub enum Stat<'a> {
    Number(&'a str, u64),
    Text(&'a str, &'a str),
}

/// Times are in nanoseconds since the profile's start.
pub struct Event<'a> {
    pub name: &'a str,
    pub start: u64,
    pub end: u64,
    pub stats: &'a [Stat<'a>],
}

#[derive(Default)]
pub struct Plane {
    /// Of events and of stats alike.
    ids: BTreeMap<String, u64>,
    lines: BTreeMap<u64, Proto>,
    stats: Vec<Proto>,
}

impl Plane {
    fn id(&mut self, name: &str) -> u64 {
        let next = self.ids.len() as u64 + 1;
        *self.ids.entry(name.to_owned()).or_insert(next)
    }

    fn stat(&mut self, stat: Stat) -> Proto {
        match stat {
            Stat::Number(name, number) => proto().number(1, self.id(name)).number(3, number),
            Stat::Text(name, text) => proto().number(1, self.id(name)).number(7, self.id(text)),
        }
    }

    pub fn add_stat(&mut self, stat: Stat) {
        let stat = self.stat(stat);
        self.stats.push(stat);
    }

    pub fn add(&mut self, line: u64, Event { name, start, end, stats }: Event) {
        let event = proto().number(1, self.id(name)).number(2, 1000 * start).number(3, 1000 * (end - start));
        let event = event.repeated(4, stats.iter().map(|&stat| self.stat(stat)));
        let line = self.lines.entry(line).or_default();
        *line = std::mem::take(line).bytes(4, event);
    }

    /// Each line's name is `line_name` and its number.
    pub fn finish(self, name: &str, line_name: &str) -> Proto {
        let lines =
            self.lines.into_iter().map(|(id, events)| events.number(1, id).bytes(2, format!("{line_name}{id}")));
        let names = self.ids.iter().map(|(name, &id)| proto().number(1, id).bytes(2, proto().bytes(2, name)));
        proto().bytes(2, name).repeated(3, lines).repeated(4, names.clone()).repeated(5, names).repeated(6, self.stats)
    }
}

/// An HLO parameter of so many bfloat16 elements.
pub fn parameter(id: u64, elements: u64) -> Proto {
    proto().bytes(2, "parameter").number(35, id).bytes(3, proto().number(2, 16).numbers(3, [elements]))
}

/// An HLO collective that lacks its groups.
pub fn collective(name: &str, opcode: &str, operands: &[u64]) -> Proto {
    let instruction = proto().bytes(1, name).bytes(2, opcode).number(35, u32::MAX.into()).number(26, 1);
    instruction.numbers(36, operands.iter().copied())
}

/// The plane with the HLO of program 1. Its computations are numbered from 1, and `devices` are those of its partitions.
pub fn program(computations: Vec<Vec<Proto>>, devices: impl IntoIterator<Item = u64>) -> Proto {
    let computations =
        (1..).zip(computations).map(|(id, instructions)| proto().repeated(2, instructions).number(5, id));
    let assignment = proto().repeated(3, devices.into_iter().map(|device| proto().numbers(1, [device])));
    let hlo = proto().bytes(1, proto().repeated(3, computations).bytes(15, assignment));
    let metadata = proto().bytes(2, "jit_step(1)").bytes(5, proto().bytes(6, hlo));
    proto().bytes(2, "/host:metadata").bytes(4, proto().number(1, 1).bytes(2, metadata))
}

/// `start` and `stop` are on the wall clock.
pub fn space(host: &str, planes: Vec<Proto>, start: u64, stop: u64) -> Proto {
    let mut environment = Plane::default();
    environment.add_stat(Stat::Number("profile_start_time", start));
    environment.add_stat(Stat::Number("profile_stop_time", stop));
    proto().repeated(1, planes).bytes(1, environment.finish("Task Environment", "")).bytes(4, host)
}
