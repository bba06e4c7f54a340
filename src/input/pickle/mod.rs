//! Python's pickles of plain data, in protocols 2 to 5. Nothing in a pickle is looked up or run.
//!
//! A pickle may use a value again, so a small pickle can be endless or vast as a tree. The crates for the format set no
//! limits on that.

mod machine;

pub use machine::FIRST_BYTE;

use super::compression::{FREE_GROWTH, MOST_GROWTH};
use machine::Object;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Deserialize, Deserializer, Error as _, IntoDeserializer, Visitor};
use std::borrow::Cow;
use std::cell::Cell;

/// As for JSON.
const DEEPEST: usize = 128;
/// About the memory that a value takes once it is read, apart from its text.
const BYTES_PER_VALUE: usize = 32;

/// Values that `T` has no field for are skipped without being looked at.
pub fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> anyhow::Result<T> {
    let unpickled = machine::run(bytes)?;
    let bytes_left = &Cell::new(bytes.len() as u64 * MOST_GROWTH + FREE_GROWTH);
    Ok(T::deserialize(ObjectReader { object: unpickled.top, containers: &unpickled.containers, depth: 0, bytes_left })?)
}

/// Gives one object of a pickle to serde.
#[derive(Clone, Copy)]
struct ObjectReader<'r, 'a> {
    object: Object<'a>,
    containers: &'r [Vec<Object<'a>>],
    depth: usize,
    /// The memory that the values which are read may still take.
    bytes_left: &'r Cell<u64>,
}

impl<'a> ObjectReader<'_, 'a> {
    fn item(self, object: Object<'a>) -> Self {
        ObjectReader { object, depth: self.depth + 1, ..self }
    }

    fn check_limits(self) -> Result<(), Error> {
        if self.depth > DEEPEST {
            return Err(Error::custom(format!("it is nested over {DEEPEST} deep")));
        }
        let text_bytes = if let Object::String(text) = self.object { text.len() } else { 0 };
        let Some(bytes_left) = self.bytes_left.get().checked_sub((text_bytes + BYTES_PER_VALUE) as u64) else {
            return Err(Error::custom(format!("it grows by over {MOST_GROWTH} times as it is read")));
        };
        self.bytes_left.set(bytes_left);
        Ok(())
    }
}

impl<'a> IntoDeserializer<'a> for ObjectReader<'_, 'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Deserializer<'a> for ObjectReader<'_, 'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.check_limits()?;
        match self.object {
            Object::None => visitor.visit_unit(),
            Object::Bool(value) => visitor.visit_bool(value),
            Object::Signed(value) => visitor.visit_i64(value),
            Object::Unsigned(value) => visitor.visit_u64(value),
            Object::Float(value) => visitor.visit_f64(value),
            Object::String(bytes) => match String::from_utf8_lossy(bytes) {
                Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
                Cow::Owned(text) => visitor.visit_string(text),
            },
            Object::List(place) => {
                let items = self.containers[place].iter().map(|&item| self.item(item));
                SeqDeserializer::new(items).deserialize_any(visitor)
            }
            Object::Dict(place) => {
                let pairs = self.containers[place].as_chunks().0.iter();
                let members = pairs.map(|&[key, value]| (self.item(key), self.item(value)));
                MapDeserializer::new(members).deserialize_any(visitor)
            }
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.object, Object::None) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier
    }
}

#[cfg(test)]
mod tests {
    use super::parse;
    use serde_json::{Value, json};

    fn pickled(statements: &str, protocol: u32) -> Vec<u8> {
        let script = format!("import pickle, sys\n{statements}\npickle.dump(value, sys.stdout.buffer, {protocol})");
        std::process::Command::new("python3").args(["-c", &script]).output().unwrap().stdout
    }

    #[test]
    fn it_reads_what_python_writes() {
        let statements = "shared = ['é', (1,), (2, 3, 4, 5)]\n\
                          value = {'n': [-1, 300, -70000, 2**62, 2**64 - 1, 2**200, 0.5, None, True], 'a': shared, 'b': shared}";
        let shared = json!(["é", [1], [2, 3, 4, 5]]);
        let numbers = json!([-1, 300, -70000, 1u64 << 62, u64::MAX, null, 0.5, null, true]);
        for protocol in 2..=5 {
            let value: Value = parse(&pickled(statements, protocol)).unwrap();
            assert_eq!(value, json!({"n": numbers, "a": shared, "b": shared}));
        }
    }

    #[test]
    fn a_list_that_holds_itself_and_a_vast_tree_are_refused() {
        let endless = pickled("value = []; value.append(value)", 2);
        assert!(parse::<Value>(&endless).unwrap_err().to_string().contains("nested over 128"));
        let vast = pickled("value = ['x' * 100000]\nfor _ in range(60): value = [value, value]", 2);
        assert!(parse::<Value>(&vast).unwrap_err().to_string().contains("grows by over"));
    }
}
