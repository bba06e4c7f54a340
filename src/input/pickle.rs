//! Python's pickles of plain data, in protocols 2 to 5. Nothing in a pickle is looked up or run.
//!
//! A pickle may use a value again, so a small pickle can be endless or vast as a tree. The crates for the format set no
//! limits on that.

use super::compression::{FREE_GROWTH, MOST_GROWTH};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use serde_json::Value;

/// Every pickle of these protocols starts with this byte.
pub const FIRST_BYTE: u8 = opcode::PROTO;
/// As for JSON.
const DEEPEST: usize = 128;
const DAMAGED: &str = "it is a damaged pickle";

/// By their names in Python's `pickletools`.
mod opcode {
    pub const PROTO: u8 = 0x80;
    pub const FRAME: u8 = 0x95;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const MEMOIZE: u8 = 0x94;
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const EMPTY_DICT: u8 = b'}';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const LIST: u8 = b'l';
    pub const TUPLE: u8 = b't';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const LONG1: u8 = 0x8a;
    pub const BINFLOAT: u8 = b'G';
    pub const BINUNICODE: u8 = b'X';
    pub const SHORT_BINUNICODE: u8 = 0x8c;
}

/// A place in the machine's `objects`.
type ObjectIndex = usize;

enum Object {
    Plain(Value),
    List(Vec<ObjectIndex>),
    /// Keys and values in turn.
    Dict(Vec<ObjectIndex>),
}

/// Which items an opcode takes from the stack.
enum Operands {
    Last(usize),
    SinceMark,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<ObjectIndex>,
    marks: Vec<usize>,
    memo: FxHashMap<usize, ObjectIndex>,
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<()> {
        use opcode::*;
        loop {
            match self.take(1)?[0] {
                STOP => return Ok(()),
                PROTO => _ = self.take(1)?,
                FRAME => _ = self.take(8)?,
                MARK => self.marks.push(self.stack.len()),
                APPEND => self.extend(Operands::Last(1))?,
                SETITEM => self.extend(Operands::Last(2))?,
                APPENDS | SETITEMS => self.extend(Operands::SinceMark)?,
                BINPUT => self.unsigned(1).and_then(|key| self.remember(key))?,
                LONG_BINPUT => self.unsigned(4).and_then(|key| self.remember(key))?,
                MEMOIZE => self.remember(self.memo.len())?,
                BINGET => self.unsigned(1).and_then(|key| self.recall(key))?,
                LONG_BINGET => self.unsigned(4).and_then(|key| self.recall(key))?,
                code => {
                    let object = self.object(code)?;
                    self.stack.push(self.objects.len());
                    self.objects.push(object);
                }
            }
        }
    }

    fn object(&mut self, code: u8) -> Result<Object> {
        use opcode::*;
        Ok(match code {
            EMPTY_DICT => Object::Dict(Vec::new()),
            EMPTY_LIST | EMPTY_TUPLE => Object::List(Vec::new()),
            LIST | TUPLE => Object::List(self.pop(Operands::SinceMark)?),
            TUPLE1 => Object::List(self.pop(Operands::Last(1))?),
            TUPLE2 => Object::List(self.pop(Operands::Last(2))?),
            TUPLE3 => Object::List(self.pop(Operands::Last(3))?),
            _ => Object::Plain(self.plain(code)?),
        })
    }

    fn plain(&mut self, code: u8) -> Result<Value> {
        use opcode::*;
        Ok(match code {
            NONE => Value::Null,
            NEWTRUE => true.into(),
            NEWFALSE => false.into(),
            BININT1 => self.unsigned(1)?.into(),
            BININT2 => self.unsigned(2)?.into(),
            BININT => self.signed(4)?,
            LONG1 => self.unsigned(1).and_then(|size| self.signed(size))?,
            BINFLOAT => f64::from_be_bytes(self.take(8)?.try_into()?).into(),
            SHORT_BINUNICODE => self.unsigned(1).and_then(|size| self.string(size))?,
            BINUNICODE => self.unsigned(4).and_then(|size| self.string(size))?,
            _ => bail!("it is no pickle of plain data: it has the operation {code:#04x}"),
        })
    }

    fn take(&mut self, size: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..size).context("it is cut short")
    }

    fn unsigned(&mut self, size: usize) -> Result<usize> {
        Ok(self.take(size)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// Null if JSON has no number that large.
    fn signed(&mut self, size: usize) -> Result<Value> {
        let bytes = self.take(size)?;
        if size > size_of::<i128>() {
            return Ok(Value::Null);
        }
        let sign_bits = bytes.last().map_or(0, |&last| i128::from(last as i8 >> 7));
        let value = bytes.iter().rfold(sign_bits, |value, &byte| value << 8 | i128::from(byte));
        Ok(serde_json::Number::from_i128(value).into())
    }

    fn string(&mut self, size: usize) -> Result<Value> {
        Ok(String::from_utf8_lossy(self.take(size)?).into())
    }

    fn pop(&mut self, operands: Operands) -> Result<Vec<ObjectIndex>> {
        let first = match operands {
            Operands::Last(count) => self.stack.len().checked_sub(count),
            Operands::SinceMark => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(first.context(DAMAGED)?))
    }

    fn top(&self) -> Result<ObjectIndex> {
        self.stack.last().copied().context(DAMAGED)
    }

    /// Moves items into the list or the dict below them.
    fn extend(&mut self, operands: Operands) -> Result<()> {
        let items = self.pop(operands)?;
        let top = self.top()?;
        let (Object::List(known) | Object::Dict(known)) = &mut self.objects[top] else { bail!(DAMAGED) };
        known.extend(items);
        Ok(())
    }

    fn remember(&mut self, key: usize) -> Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: usize) -> Result<()> {
        self.stack.push(*self.memo.get(&key).context(DAMAGED)?);
        Ok(())
    }
}

/// Copies objects into a tree, each as often as it is used.
struct Unfolder<'a> {
    objects: &'a [Object],
    unwanted_key: &'a str,
    /// The memory that the tree may still take.
    bytes_left: u64,
}

impl Unfolder<'_> {
    fn value(&mut self, index: ObjectIndex, depth: usize) -> Result<Value> {
        ensure!(depth <= DEEPEST, "it is nested over {DEEPEST} deep");
        let object = &self.objects[index];
        let text_bytes = if let Object::Plain(Value::String(text)) = object { text.len() } else { 0 };
        let bytes_left = self.bytes_left.checked_sub((text_bytes + 2 * size_of::<Value>()) as u64);
        self.bytes_left = bytes_left.with_context(|| format!("it grows by over {MOST_GROWTH} times as it is read"))?;
        match object {
            Object::Plain(value) => Ok(value.clone()),
            Object::List(items) => items.iter().map(|&item| self.value(item, depth + 1)).collect(),
            Object::Dict(items) => self.members(items, depth + 1),
        }
    }

    fn members(&mut self, items: &[ObjectIndex], depth: usize) -> Result<Value> {
        let mut members = serde_json::Map::new();
        for &[key, value] in items.as_chunks().0 {
            let key = match self.value(key, depth)? {
                Value::String(text) => text,
                other => other.to_string(),
            };
            if key != self.unwanted_key {
                members.insert(key, self.value(value, depth)?);
            }
        }
        Ok(members.into())
    }
}

/// Dicts' members with the key `unwanted_key` are left out.
pub fn parse(bytes: &[u8], unwanted_key: &str) -> Result<Value> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    machine.run()?;
    let bytes_left = bytes.len() as u64 * MOST_GROWTH + FREE_GROWTH;
    Unfolder { objects: &machine.objects, unwanted_key, bytes_left }.value(machine.top()?, 0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_reads_what_python_writes() {
        let value = "shared = ['é', (1,), (2, 3, 4, 5)]; value = {7: [-1, 300, -70000, 2**62, 2**64 - 1, 2**200, 0.5, None, True], \
                     'a': shared, 'b': shared, 'frames': 1}";
        let shared = serde_json::json!(["é", [1], [2, 3, 4, 5]]);
        let numbers = serde_json::json!([-1, 300, -70000, 1u64 << 62, u64::MAX, null, 0.5, null, true]);
        for protocol in 2..=5 {
            let script = format!("import pickle, sys; {value}; pickle.dump(value, sys.stdout.buffer, {protocol})");
            let bytes = std::process::Command::new("python3").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(
                super::parse(&bytes, "frames").unwrap(),
                serde_json::json!({"7": numbers, "a": shared, "b": shared})
            );
        }
    }
}
