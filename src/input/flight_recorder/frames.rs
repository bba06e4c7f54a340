//! Finds the line of the job's own code in an entry's stack. Only a pickle has stacks.

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use std::borrow::Cow;
use std::fmt;

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub struct Frame<'a> {
    #[serde(borrow, default)]
    filename: Cow<'a, str>,
    line: Option<i64>,
}

impl Frame<'_> {
    fn is_the_jobs_own(&self) -> bool {
        self.line.is_some() && self.filename.ends_with(".py") && !self.filename.contains("/torch/")
    }
}

/// Such as `core/train.py:15`. One folder is enough to tell files of one name apart, and fits into a table.
impl fmt::Display for Frame<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let start = self.filename.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at + 1);
        write!(formatter, "{}:{}", &self.filename[start..], self.line.unwrap_or_default())
    }
}

/// The innermost Python frame outside PyTorch. The frames beyond it are most of a dump, and are skipped.
pub fn innermost_own<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Frame<'de>>, D::Error> {
    deserializer.deserialize_any(Stack)
}

struct Stack;

impl<'de> Visitor<'de> for Stack {
    type Value = Option<Frame<'de>>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of frames")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut frames: A) -> Result<Self::Value, A::Error> {
        while let Some(frame) = frames.next_element::<Frame>()? {
            if frame.is_the_jobs_own() {
                while frames.next_element::<IgnoredAny>()?.is_some() {}
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }
}
