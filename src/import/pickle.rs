//! Python's pickles of plain data, in protocols 2 to 5. Nothing in one is looked up or run.
//!
//! A pickle may use a value again, so a small one can be endless or vast as a tree. The crates for it set no limits.

use super::text::{FREE_GROWTH, MOST_GROWTH};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use serde_json::Value;

/// As for JSON.
const DEEPEST: usize = 128;

/// Items are indices of other nodes.
enum Node {
    Plain(Value),
    List(Vec<usize>),
    /// Keys and values in turn.
    Dict(Vec<usize>),
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: FxHashMap<usize, usize>,
}

const DAMAGED: &str = "it is a damaged pickle";

impl<'a> Machine<'a> {
    fn take(&mut self, size: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..size).context("it is cut short")
    }

    fn number(&mut self, size: usize) -> Result<usize> {
        Ok(self.take(size)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn signed(&mut self, size: usize) -> Result<Value> {
        let bytes = self.take(size)?;
        let sign = bytes.last().map_or(0, |&last| i128::from(last as i8 >> 7));
        let value = (size <= 16).then(|| bytes.iter().rfold(sign, |value, &byte| value << 8 | i128::from(byte)));
        Ok(value.and_then(serde_json::Number::from_i128).into())
    }

    /// The last `count` items of the stack, or those since the last mark.
    fn pop(&mut self, count: Option<usize>) -> Result<Vec<usize>> {
        let from = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        Ok(self.stack.split_off(from.filter(|&from| from <= self.stack.len()).context(DAMAGED)?))
    }

    fn top(&self) -> Result<usize> {
        self.stack.last().copied().context(DAMAGED)
    }

    fn extend(&mut self, count: Option<usize>) -> Result<()> {
        let (items, top) = (self.pop(count)?, self.top()?);
        let (Node::List(known) | Node::Dict(known)) = &mut self.nodes[top] else { bail!(DAMAGED) };
        known.extend(items);
        Ok(())
    }

    /// Returns the node that the operation makes, if it makes one.
    fn step(&mut self, code: u8) -> Result<Option<Node>> {
        let plain = |value: Value| Ok(Some(Node::Plain(value)));
        match code {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'a' => self.extend(Some(1))?,
            b's' => self.extend(Some(2))?,
            b'e' | b'u' => self.extend(None)?,
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 { self.memo.len() } else { self.number(if code == b'q' { 1 } else { 4 })? };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).context(DAMAGED)?);
            }
            b'}' => return Ok(Some(Node::Dict(Vec::new()))),
            b']' | b')' => return Ok(Some(Node::List(Vec::new()))),
            b't' | b'l' => return Ok(Some(Node::List(self.pop(None)?))),
            0x85..=0x87 => return Ok(Some(Node::List(self.pop(Some(usize::from(code - 0x84)))?))),
            b'N' => return plain(Value::Null),
            0x88 | 0x89 => return plain((code == 0x88).into()),
            b'K' | b'M' => return plain(self.number(if code == b'K' { 1 } else { 2 })?.into()),
            b'J' => return plain(self.signed(4)?),
            0x8a => return self.number(1).and_then(|size| plain(self.signed(size)?)),
            b'G' => return plain(f64::from_be_bytes(self.take(8)?.try_into()?).into()),
            b'X' | 0x8c => {
                let size = self.number(if code == b'X' { 4 } else { 1 })?;
                return plain(String::from_utf8_lossy(self.take(size)?).into());
            }
            _ => bail!("it is no pickle of plain data: it has the operation {code:#04x}"),
        }
        Ok(None)
    }

    /// `room` is the memory that it may still take.
    fn tree(&self, index: usize, depth: usize, room: &mut u64, unwanted: &str) -> Result<Value> {
        ensure!(depth <= DEEPEST, "it is nested over {DEEPEST} deep");
        let size = if let Node::Plain(Value::String(text)) = &self.nodes[index] { text.len() } else { 0 };
        *room = room
            .checked_sub((size + 2 * size_of::<Value>()) as u64)
            .with_context(|| format!("it grows by over {MOST_GROWTH} times as it is read"))?;
        let mut inner = |index: usize| self.tree(index, depth + 1, room, unwanted);
        match &self.nodes[index] {
            Node::Plain(value) => Ok(value.clone()),
            Node::List(items) => items.iter().map(|&item| inner(item)).collect(),
            Node::Dict(items) => {
                let mut members = serde_json::Map::new();
                for &[key, value] in items.as_chunks().0 {
                    let key = inner(key).map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned))?;
                    if key != unwanted {
                        members.insert(key, inner(value)?);
                    }
                }
                Ok(members.into())
            }
        }
    }
}

/// Members with the key `unwanted` are left out.
pub fn parse(bytes: &[u8], unwanted: &str) -> Result<Value> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    while let &[code] = machine.take(1)?
        && code != b'.'
    {
        if let Some(node) = machine.step(code)? {
            machine.stack.push(machine.nodes.len());
            machine.nodes.push(node);
        }
    }
    machine.tree(machine.top()?, 0, &mut (bytes.len() as u64 * MOST_GROWTH + FREE_GROWTH), unwanted)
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
