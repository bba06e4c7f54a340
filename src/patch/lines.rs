//! Puts our lines into a file's text, and takes them out. Each ends in a marker and no other line is touched, so
//! taking them out restores every byte, with no backup and whatever else was edited meanwhile.

use super::rule::Rule;
use super::tokens::Source;
use anyhow::{Context, Result};

/// After `  //`, or in CMake and Python `  #`.
const MARKER: &str = " cclscope rule: ";

fn is_ours(line: &[u8]) -> bool {
    let line = line.trim_ascii_end();
    let name = line.iter().rev().take_while(|&&byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)).count();
    // A formatter may have changed the spaces before the comment.
    line[..line.len() - name]
        .strip_suffix(MARKER.as_bytes())
        .is_some_and(|code| code.ends_with(b"//") || code.ends_with(b"#"))
}

pub fn remove(text: &[u8]) -> Vec<u8> {
    text.split_inclusive(|&byte| byte == b'\n').filter(|line| !is_ours(line)).collect::<Vec<_>>().concat()
}

/// `text` must have none of our lines in it. Returns the new one, and how many lines each rule put in.
pub fn insert(text: &[u8], rules: &[&Rule], comment: &str) -> Result<(Vec<u8>, Vec<usize>)> {
    let source = Source::new(text);
    let (mut lines, mut counts) = (Vec::new(), Vec::new());
    for rule in rules {
        let places = rule.places(&source).with_context(|| format!("rule `{}` doesn't fit", rule.name))?;
        counts.push(places.len());
        lines.extend(places.into_iter().map(|place| (place, rule)));
    }
    lines.sort_by_key(|(place, _)| place.offset);
    let mut patched = Vec::new();
    let mut copied = 0;
    for (place, rule) in lines {
        patched.extend_from_slice(&text[copied..place.offset]);
        copied = place.offset;
        let line_break = if text[..copied].ends_with(b"\r\n") { "\r\n" } else { "\n" };
        patched.extend_from_slice(place.indent);
        patched.extend_from_slice(format!("{}  {comment}{MARKER}{}{line_break}", place.text, rule.name).as_bytes());
    }
    patched.extend_from_slice(&text[copied..]);
    Ok((patched, counts))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Applies a rule that inserts `P;`, and shows the result without markers.
    fn apply(fields: &str, text: &str) -> Result<String> {
        let rule: Rule = toml::from_str(&format!("name = 'r'\nfile = 'f'\ninsert = 'P;'\n{fields}")).unwrap();
        let (patched, _) = insert(text.as_bytes(), &[&rule], "//")?;
        assert_eq!(remove(&patched), text.as_bytes());
        Ok(String::from_utf8(patched).unwrap().replace(&format!("  //{MARKER}r"), ""))
    }

    /// `expected` is the source with our lines in it.
    fn check(fields: &str, expected: &str) {
        let text: String = expected.split_inclusive('\n').filter(|line| line.trim() != "P;").collect();
        assert_eq!(apply(fields, &text).unwrap(), expected);
    }

    fn error(fields: &str, text: &str) -> String {
        format!("{:#}", apply(fields, text).unwrap_err())
    }

    #[test]
    fn only_a_definition_is_a_scope() {
        let text = r#"
// void pump() { in a comment \
   void pump() { that goes on
/* void pump() { */
#define PUMP void pump() { \
  }
const char* a = "void pump() { \" {";
const char* b = R"x(void pump() { )" )x";
char c = '{'; int d = 1'000;
void pump(int);
void other() { if (pump(1)) { x.pump(2); } }
struct S { S() : a(1), pump(2) { } };
void pump(int n) const {
  P;
  work();
}
"#;
        check("in = ['pump']\nat = 'start'", text);
    }

    #[test]
    fn classes_constructors_and_destructors_are_told_apart() {
        let text = |constructor, destructor, member| {
            format!(
                "template <int N> struct Box;\nstruct Box* pointer;\ntemplate <> struct alignas(16) Box<Pair<1, 2>> \
                 : public Base<3> {{\n  Box(int n = f(1)) : a{{n}}, b(g(n)) {{\n{constructor}    one();\n  }}\n  \
                 ~Box() {{\n{destructor}    two();\n  }}\n  int a;\n{member}}};\n"
            )
        };
        check("in = ['Box', 'Box']\nat = 'start'", &text("    P;\n", "", ""));
        check("in = ['Box', '~Box']\nat = 'start'", &text("", "    P;\n", ""));
        check("in = ['Box']\nat = 'end'", &text("", "", "  P;\n"));
    }

    #[test]
    fn a_line_goes_beside_the_whole_statement() {
        let text = |before, after| {
            format!(
                "void f() {{\n  first();\n#if A\n{before}  for (i = 0; i < n; i++)\n    CHECK(s->go(a,\n      b)); /* one\n  \
                 two */\n{after}#endif\n  gos->go();\n}}\n"
            )
        };
        check("in = ['f']\nat = 'before'\nanchor = 's->go'", &text("  P;\n", ""));
        check("in = ['f']\nat = 'after'\nanchor = 's->go'", &text("", "  P;\n"));
    }

    #[test]
    fn a_second_line_can_go_inside_the_loop_or_the_lambda_that_follows() {
        let fields = "in = ['f']\nat = 'before'\nanchor = 'spin'\ninside = 'P;'";
        check(fields, "void f() {\n  P;\n  while (spin()) {\n    P;\n#if A\n    g();\n#endif\n  }\n}\n");
        check(fields, "void f() {\n  P;\n  spin<4>([=](bool last) {\n    P;\n    return g();\n  });\n}\n");
        assert!(error(fields, "void f() {\n  spin();\n}\nvoid g() {\n}\n").ends_with("no block follows line 2"));
    }

    #[test]
    fn overloads_and_families_of_names_can_be_chosen() {
        let text = |first, second, other| {
            format!(
                "void put(int size);\nvoid put(int size) {{\n{first}  a();\n}}\nvoid put(int at, int size) {{\n{second}  b();\n}}\n\
                 void put() {{ c(); }}\nvoid putAll() {{\n{other}  if (d) {{\n    put();\n  }}\n}}\n"
            )
        };
        check("in = ['put']\nat = 'start'\nsignature = 'int at'", &text("", "  P;\n", ""));
        check("in = ['put']\nat = 'start'\nmatches = 'some'", &text("  P;\n", "  P;\n", ""));
        check("in = ['p*|!put']\nat = 'start'", &text("", "", "  P;\n"));
        check("at = 'before'\nanchor = ['z()', 'b()', 'a()']", &text("", "  P;\n", ""));
        check(
            "in = ['f']\nunless = 'p->f'\nat = 'start'",
            "void f() {\n  p->f();\n}\nvoid A::f() {\n  P;\n  g();\n}\n",
        );
        check("in = ['get']\nat = 'start'\nmatches = 'any'", &text("", "", ""));
        assert!(error("at = 'after'\nanchor = 'z'\nmatches = 'some'", &text("", "", "")).contains("found nowhere"));
        check("in = ['S']\nat = 'end'", "struct __attribute__((aligned(16))) S {\n  int a;\n  P;\n};\n");
    }

    #[test]
    fn a_function_that_each_branch_of_a_condition_opens_is_one() {
        check(
            "in = ['S', 'f']\nat = 'start'",
            "struct S {\n#if A\nvoid f() {\n#else\nint f() {\n#endif\n  P;\n  g();\n}\n};\n",
        );
    }

    #[test]
    fn line_breaks_and_a_missing_last_one_are_kept() {
        check("at = 'includes'", "\u{feff}#  include <a> // b\r\nP;\r\n#include <c>\r\nint d;");
    }

    #[test]
    fn a_rule_that_does_not_fit_says_why() {
        let overloads = "void f(int) {\n}\nvoid f(long) {\n}\n";
        assert_eq!(error("in = ['f']\nat = 'start'", overloads), "rule `r` doesn't fit: `f` is found 2 times, not 1");
        assert!(error("in = ['g']\nat = 'start'", overloads).ends_with("there is no definition of `g`"));
        assert!(error("at = 'before'\nanchor = 'g'", overloads).ends_with("`g` is found 0 times, not 1"));
        assert!(
            error("in = ['f']\nat = 'start'", "\nvoid f() { g(); }")
                .ends_with("line 2 has other code where ours would go")
        );
        let branches = "void f() {\n  if (a) b();\n  else c();\n  for (;\n d; ) { }\n}\n";
        assert!(error("at = 'after'\nanchor = 'b'", branches).contains("not a simple one"));
        assert!(error("at = 'before'\nanchor = 'c'", branches).contains("on line 3, no statement can go"));
        assert!(error("at = 'before'\nanchor = 'd'", branches).contains("on line 5, no statement can go"));
    }

    #[test]
    fn a_check_allows_only_the_uses_that_it_lists() {
        let fields =
            "name = 'r'\nfile = 'f'\nin = ['f']\nat = 'check'\nanchor = 'w'\nonly_in = ['w &', 'p->w']\nreason = 'why'";
        let rule: Rule = toml::from_str(fields).unwrap();
        let outcome = |body: &str| {
            let text = format!("int w;\nvoid f() {{ {body} }}\n");
            match insert(text.as_bytes(), &[&rule], "//") {
                Ok((patched, _)) => Ok(patched == text.as_bytes()),
                Err(error) => Err(error.root_cause().to_string()),
            }
        };
        assert_eq!(outcome("g(w & 1, p->w, \"w\", w2); /* w */"), Ok(true));
        for body in ["return w;", "g(w & 1, w);", "g(w && 1);"] {
            assert_eq!(outcome(body), Err("line 2 uses `w` in a way that the rule doesn't allow: why".to_owned()));
        }
        assert_eq!(outcome("g();"), Err("`w` is not found: why".to_owned()));
    }

    #[test]
    fn text_cut_anywhere_does_not_panic() {
        let text = "#include <a>\nvoid f() : a{1} {\n  g(R\"x(s)x\", '\\'', \"\\\\\"); /* c */ // d\\\r\n e\n}\n";
        for end in 0..text.len() {
            assert!(apply("in = ['f']\nat = 'after'\nanchor = 'g'", &text[..end]).is_ok() == (end >= text.len() - 1));
        }
    }
}
