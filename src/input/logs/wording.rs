//! Phrases that this format's warnings share.

/// A list in a sentence names so many, and counts the others.
const MOST_NAMED: usize = 4;

/// Such as `1 line` or `2 lines`.
pub fn count_of(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as `a, b, c, d and 7 more`.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let named = Vec::from_iter(names.by_ref().take(MOST_NAMED).map(|name| name.as_ref().to_owned())).join(", ");
    match names.count() {
        0 => named,
        others => format!("{named} and {others} more"),
    }
}
