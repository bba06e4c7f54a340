//! PTX text as words and punctuation.

use super::code::Type;

#[derive(Clone, Copy)]
pub struct Tokens {
    rest: &'static [&'static str],
}

/// A variable or a parameter.
pub struct Declaration {
    pub name: &'static str,
    pub size: usize,
    pub element: usize,
    pub align: usize,
}

impl Tokens {
    pub fn new(text: &'static str) -> Tokens {
        let bytes = text.as_bytes();
        let in_word = |at: usize| bytes.get(at).is_some_and(|c| c.is_ascii_alphanumeric() || b"_.$%".contains(c));
        let through = |from: usize, end: char| text[from..].find(end).map_or(text.len(), |at| from + at + 1);
        let mut tokens = Vec::new();
        let mut at = 0;
        while at < bytes.len() {
            let start = at;
            at += 1;
            match bytes[start] {
                0..=b' ' => continue,
                b'/' => {
                    at = through(at, '\n');
                    continue;
                }
                b'"' => at = through(at, '"'),
                _ if in_word(start) => {
                    while in_word(at) || text[at..].starts_with("::") {
                        at += if in_word(at) { 1 } else { 2 };
                    }
                }
                _ => {}
            }
            tokens.push(&text[start..at]);
        }
        Tokens { rest: tokens.leak() }
    }

    /// The token `ahead` places on, or "" past the end.
    pub fn peek(&self, ahead: usize) -> &'static str {
        self.rest.get(ahead).copied().unwrap_or("")
    }

    pub fn take(&mut self) -> &'static str {
        let Some((first, rest)) = self.rest.split_first() else { lacks!("PTX that ends early") };
        self.rest = rest;
        first
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek(0) == token && self.take() == token
    }

    pub fn skip_past(&mut self, token: &str) {
        while self.take() != token {}
    }

    /// Skips to the end of a top-level item, and says whether that had a body.
    pub fn skip_item(&mut self) -> bool {
        let (mut depth, mut initialised) = (0, false);
        loop {
            match self.take() {
                "=" => initialised |= depth == 0,
                "{" => depth += 1,
                "}" if depth == 1 && !initialised => return true,
                "}" => depth -= 1,
                ";" if depth == 0 => return false,
                _ => {}
            }
        }
    }

    pub fn declaration(&mut self) -> Declaration {
        let (mut element, mut align) = (1, 1);
        while let Some(word) = self.peek(0).strip_prefix('.') {
            self.take();
            if word == "align" {
                align = number(self.take()) as usize;
            } else if let Some(kind) = Type::parse(word) {
                element = kind.bits as usize / 8;
            }
        }
        let name = self.take();
        let mut size = element;
        if self.eat("[") {
            size *= if self.peek(0) == "]" { 0 } else { number(self.take()) as usize };
            self.take();
        }
        Declaration { name, size, element, align: align.max(element) }
    }
}

/// The bits of a literal: decimal, hexadecimal, or a float in hexadecimal.
pub fn number(text: &str) -> u64 {
    let parsed = match text.split_at_checked(2) {
        Some(("0x" | "0f" | "0d" | "0F" | "0D", digits)) => u64::from_str_radix(digits.trim_end_matches('U'), 16),
        _ => text.trim_end_matches('U').parse(),
    };
    parsed.unwrap_or_else(|_| lacks!("the PTX literal {text}"))
}
