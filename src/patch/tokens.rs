//! C++ source as tokens, without its comments, literals' contents and preprocessor lines.

pub struct Source<'a> {
    pub text: &'a [u8],
    pub tokens: Vec<Token<'a>>,
    /// The starts of the lines before which another line can go: those outside comments, literals and directives.
    pub free_lines: Vec<usize>,
    /// The first free line after the first `#include`.
    pub after_include: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    /// A word, a whole literal, or one character of punctuation.
    pub text: &'a [u8],
    pub start: usize,
}

/// An `#if` that is open.
struct Condition {
    start: usize,
    first_token: usize,
    first_branch_end: Option<usize>,
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

impl<'a> Source<'a> {
    pub fn new(text: &'a [u8]) -> Source<'a> {
        let mut source = Source { text, tokens: Vec::new(), free_lines: Vec::new(), after_include: None };
        // The words of the directive that we are in, if we are in one.
        let mut directive: Option<Vec<&[u8]>> = None;
        let mut conditions: Vec<Condition> = Vec::new();
        let mut at = if text.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 };
        while at < text.len() {
            let start = at;
            at = end_of_piece(text, start);
            match &text[start..at] {
                b"\n" => {
                    source.free_lines.push(at);
                    match directive.take().and_then(|words| words.first().copied()).unwrap_or_default() {
                        b"include" => _ = source.after_include.get_or_insert(at),
                        b"if" | b"ifdef" | b"ifndef" => conditions.push(Condition {
                            start: at,
                            first_token: source.tokens.len(),
                            first_branch_end: None,
                        }),
                        b"else" | b"elif" => conditions
                            .last_mut()
                            .into_iter()
                            .for_each(|open| _ = open.first_branch_end.get_or_insert(source.tokens.len())),
                        b"endif" => conditions.pop().into_iter().for_each(|condition| source.close(condition, at)),
                        _ => {}
                    }
                }
                [b'/', b'/' | b'*', ..] | [b'\\', .., b'\n'] | [0..=b' '] => {}
                b"#" if directive.is_none() => directive = Some(Vec::new()),
                piece => match &mut directive {
                    Some(words) => words.push(piece),
                    None => source.tokens.push(Token { text: piece, start }),
                },
            }
        }
        source
    }

    /// Branches that each open the same function or call would never balance. Then only the first counts, and no line
    /// can go into them.
    fn close(&mut self, Condition { start, first_token, first_branch_end }: Condition, end: usize) {
        let Some(branch_end) = first_branch_end else { return };
        let depth =
            |token: &Token| i32::from(matches!(token.text, b"{" | b"(")) - i32::from(matches!(token.text, b"}" | b")"));
        if self.tokens[first_token..branch_end].iter().map(depth).sum::<i32>() != 0 {
            self.tokens.truncate(branch_end);
            self.free_lines.retain(|line| !(start..end).contains(line));
        }
    }

    /// The text of a token, or nothing if there is no such token.
    pub fn at(&self, index: usize) -> &'a [u8] {
        self.tokens.get(index).map_or(b"", |token| token.text)
    }

    /// The token that closes the bracket at `open`.
    pub fn closing(&self, open: usize) -> Option<usize> {
        let opener = self.at(open);
        let closer: &[u8] = match opener {
            b"(" => b")",
            b"{" => b"}",
            b"<" => b">",
            _ => return None,
        };
        let mut depth = 0;
        (open..self.tokens.len()).find(|&index| {
            depth += i32::from(self.at(index) == opener) - i32::from(self.at(index) == closer);
            depth == 0
        })
    }

    pub fn line_of(&self, token: usize) -> usize {
        1 + self.text[..self.tokens[token].start].iter().filter(|&&byte| byte == b'\n').count()
    }
}

/// Where the comment, literal, word, line continuation or single character at `start` ends.
fn end_of_piece(text: &[u8], start: usize) -> usize {
    let past = |from: usize, end: &[u8]| {
        let found = text[from..].windows(end.len()).position(|window| window == end);
        found.map_or(text.len(), |at| from + at + end.len())
    };
    match text[start..] {
        [b'/', b'*', ..] => past(start + 2, b"*/"),
        [b'/', b'/', ..] => end_of_escaped(text, start, b'\n'),
        [quote @ (b'"' | b'\''), ..] => {
            let end = end_of_escaped(text, start + 1, quote);
            end + usize::from(text.get(end) == Some(&quote))
        }
        [b'\\', b'\n', ..] => start + 2,
        [b'\\', b'\r', b'\n', ..] => start + 3,
        [first, ..] if in_word(first) => {
            // A number may have apostrophes between its digits.
            let goes_on = |byte: u8| in_word(byte) || (first.is_ascii_digit() && byte == b'\'');
            let end = start + text[start..].iter().take_while(|&&byte| goes_on(byte)).count();
            if !matches!(&text[start..end], b"R" | b"LR" | b"uR" | b"UR" | b"u8R") || text.get(end) != Some(&b'"') {
                return end;
            }
            let body = past(end, b"(");
            past(body, &[b")", &text[end + 1..body.max(end + 2) - 1], b"\""].concat())
        }
        _ => start + 1,
    }
}

/// The first `end` or line break from `at` on that no backslash escapes.
fn end_of_escaped(text: &[u8], mut at: usize, end: u8) -> usize {
    loop {
        at += match text[at..] {
            [b'\\', b'\r', b'\n', ..] => 3,
            [b'\\', _, ..] => 2,
            [byte, ..] if byte != end && byte != b'\n' => 1,
            _ => return at,
        }
    }
}
