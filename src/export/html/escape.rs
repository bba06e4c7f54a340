//! Makes an input's text safe to put on the page.

use crate::model::one_line;
use serde::Serialize;

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in one_line(text).chars() {
        match character {
            '&' | '<' | '>' | '"' | '\'' => escaped += &format!("&#{};", character as u32),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// The same for sentences, which have their commands between backticks.
pub fn prose(text: &str) -> String {
    let parts = Vec::from_iter(text.split('`').map(escape));
    if parts.len().is_multiple_of(2) {
        return parts.join("`");
    }
    let marked = |(index, part): (usize, String)| if index % 2 == 1 { format!("<code>{part}</code>") } else { part };
    parts.into_iter().enumerate().map(marked).collect()
}

/// JSON that can't end the script element that it is in.
pub fn embedded_json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("all keys are strings");
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character == '<' || character.is_control() {
            escaped += &format!("\\u{:04x}", character as u32);
        } else {
            escaped.push(character);
        }
    }
    escaped
}
