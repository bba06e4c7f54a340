//! Appends the fields of a protocol buffer. A timeline has millions of small messages, so none is built as a struct first.

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;

#[derive(Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    #[inline(always)]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    #[inline(always)]
    fn tag(&mut self, field: u64, wire_type: u64) {
        self.varint(field << 3 | wire_type);
    }

    #[inline(always)]
    pub fn number(&mut self, field: u64, value: u64) -> &mut Message {
        self.tag(field, VARINT);
        self.varint(value);
        self
    }

    pub fn fixed(&mut self, field: u64, value: u64) -> &mut Message {
        self.tag(field, FIXED_64);
        self.0.extend(value.to_le_bytes());
        self
    }

    pub fn bytes(&mut self, field: u64, bytes: impl AsRef<[u8]>) -> &mut Message {
        self.tag(field, LENGTH_DELIMITED);
        self.varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    /// A message inside this one. Its length comes first, and nearly always fits into the one byte that is left for it.
    #[inline(always)]
    pub fn inner(&mut self, field: u64, fill: impl FnOnce(&mut Message) -> &mut Message) -> &mut Message {
        self.tag(field, LENGTH_DELIMITED);
        self.0.push(0);
        let start = self.0.len();
        let size = fill(self).0.len() - start;
        if size < 0x80 {
            self.0[start - 1] = size as u8;
        } else {
            let mut length = Message::default();
            length.varint(size as u64);
            self.0.splice(start - 1..start, length.0);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_inner_message_gets_a_longer_length() {
        let mut message = Message::default();
        message.inner(1, |inner| inner.bytes(2, [7; 200]));
        assert_eq!(message.0[..6], [0x0a, 0xcb, 0x01, 0x12, 0xc8, 0x01]);
        assert_eq!(message.0.len(), 206);
    }
}
