//! Runs a pickle's opcodes. Strings stay in the file's bytes, and a value that is used again is not copied.

use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;

/// Every pickle of protocols 2 to 5 starts with this byte.
pub const FIRST_BYTE: u8 = opcode::PROTO;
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

#[derive(Clone, Copy)]
pub enum Object<'a> {
    /// Also an integer that is too large for 64 bits.
    None,
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    String(&'a [u8]),
    /// A list or a tuple, by its place among the containers.
    List(usize),
    /// Its container has keys and values in turn.
    Dict(usize),
}

/// What a pickle holds.
pub struct Unpickled<'a> {
    pub top: Object<'a>,
    pub containers: Vec<Vec<Object<'a>>>,
}

/// Which items an opcode takes from the stack.
enum Operands {
    Last(usize),
    SinceMark,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    containers: Vec<Vec<Object<'a>>>,
    stack: Vec<Object<'a>>,
    marks: Vec<usize>,
    memo: FxHashMap<usize, Object<'a>>,
}

pub fn run(bytes: &[u8]) -> Result<Unpickled<'_>> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    machine.run()?;
    Ok(Unpickled { top: machine.top()?, containers: machine.containers })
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
                    self.stack.push(object);
                }
            }
        }
    }

    fn object(&mut self, code: u8) -> Result<Object<'a>> {
        use opcode::*;
        Ok(match code {
            EMPTY_DICT => Object::Dict(self.container(Operands::Last(0))?),
            EMPTY_LIST | EMPTY_TUPLE => Object::List(self.container(Operands::Last(0))?),
            LIST | TUPLE => Object::List(self.container(Operands::SinceMark)?),
            TUPLE1 => Object::List(self.container(Operands::Last(1))?),
            TUPLE2 => Object::List(self.container(Operands::Last(2))?),
            TUPLE3 => Object::List(self.container(Operands::Last(3))?),
            NONE => Object::None,
            NEWTRUE => Object::Bool(true),
            NEWFALSE => Object::Bool(false),
            BININT1 => Object::Unsigned(self.unsigned(1)? as u64),
            BININT2 => Object::Unsigned(self.unsigned(2)? as u64),
            BININT => self.signed(4)?,
            LONG1 => self.unsigned(1).and_then(|size| self.signed(size))?,
            BINFLOAT => Object::Float(f64::from_be_bytes(self.take(8)?.try_into()?)),
            SHORT_BINUNICODE => Object::String(self.unsigned(1).and_then(|size| self.take(size))?),
            BINUNICODE => Object::String(self.unsigned(4).and_then(|size| self.take(size))?),
            _ => bail!("it is no pickle of plain data: it has the operation {code:#04x}"),
        })
    }

    fn take(&mut self, size: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..size).context("it is cut short")
    }

    fn unsigned(&mut self, size: usize) -> Result<usize> {
        Ok(self.take(size)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn signed(&mut self, size: usize) -> Result<Object<'a>> {
        let bytes = self.take(size)?;
        if size > size_of::<i128>() {
            return Ok(Object::None);
        }
        let sign_bits = bytes.last().map_or(0, |&last| i128::from(last as i8 >> 7));
        let value = bytes.iter().rfold(sign_bits, |value, &byte| value << 8 | i128::from(byte));
        Ok(match u64::try_from(value) {
            Ok(unsigned) => Object::Unsigned(unsigned),
            Err(_) => i64::try_from(value).map_or(Object::None, Object::Signed),
        })
    }

    fn pop(&mut self, operands: Operands) -> Result<Vec<Object<'a>>> {
        let first = match operands {
            Operands::Last(count) => self.stack.len().checked_sub(count),
            Operands::SinceMark => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.drain(first.context(DAMAGED)?..).collect())
    }

    fn top(&self) -> Result<Object<'a>> {
        self.stack.last().copied().context(DAMAGED)
    }

    /// Moves items into a new container, and returns its place.
    fn container(&mut self, operands: Operands) -> Result<usize> {
        let items = self.pop(operands)?;
        self.containers.push(items);
        Ok(self.containers.len() - 1)
    }

    /// Moves items into the list or the dict below them.
    fn extend(&mut self, operands: Operands) -> Result<()> {
        let items = self.pop(operands)?;
        let (Object::List(place) | Object::Dict(place)) = self.top()? else { bail!(DAMAGED) };
        let known = &mut self.containers[place];
        if known.is_empty() {
            *known = items;
        } else {
            known.extend(items);
        }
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
