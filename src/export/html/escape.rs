//! Makes an input's text safe to put on the page.

use crate::model::one_line;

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
