//! Holds the direction of imports that docs/architecture.md describes: no circles, and no import against the layers.
//!
//! Any path in the code counts as an import, apart from those in tests. A module may use its ancestors' own items and its
//! descendants. A path through a re-export also leads to the module that defines the item.

use crate::harness::{Job, repository};
use proc_macro2::{Delimiter, Spacing, TokenStream, TokenTree};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A top-level module, and the modules that it may import.
struct Layer {
    name: &'static str,
    may_import: &'static [&'static str],
}

const READING_LAYERS: &[Layer] = &[
    Layer { name: "model", may_import: &[] },
    Layer { name: "input", may_import: &["model"] },
    Layer { name: "assemble", may_import: &["model", "input"] },
    Layer { name: "graph", may_import: &["model"] },
    Layer { name: "analysis", may_import: &["model", "assemble", "graph"] },
    Layer { name: "export", may_import: &["model", "assemble", "graph", "analysis"] },
    Layer { name: "profile", may_import: &["model", "input", "assemble", "analysis", "export"] },
    Layer { name: "serve", may_import: &["model", "input", "assemble", "analysis", "export", "profile"] },
    Layer { name: "spark", may_import: &["model", "input", "assemble", "analysis", "export", "profile", "serve"] },
    Layer { name: "host", may_import: &[] },
    Layer { name: "patch", may_import: &["export::file"] },
    Layer {
        name: "cli",
        may_import: &["model", "input", "assemble", "analysis", "export", "profile", "serve", "spark", "host", "patch"],
    },
];

const RUNTIME_LAYERS: &[Layer] = &[
    Layer { name: "base", may_import: &[] },
    Layer { name: "record", may_import: &["base"] },
    Layer { name: "front", may_import: &["base", "record"] },
];

/// The names in a path. A module's own path starts below the crate's root.
type Segments = Vec<String>;

fn is_within(path: &[String], outer: &str) -> bool {
    path.starts_with(&Vec::from_iter(outer.split("::").map(str::to_owned)))
}

#[derive(Default)]
struct Module {
    /// Every path in its code, as written.
    paths: Vec<Segments>,
    /// The names that its `use` declarations bring in.
    bindings: BTreeMap<String, Segments>,
    /// The paths before `::*`.
    globs: Vec<Segments>,
    /// The names of the items that it defines.
    items: BTreeSet<String>,
}

fn is_punct(token: Option<&TokenTree>, wanted: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == wanted)
}

fn name_of(token: Option<&TokenTree>) -> Option<String> {
    if let Some(TokenTree::Ident(name)) = token { Some(name.to_string()) } else { None }
}

fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let is_joint = matches!(tokens.first(), Some(TokenTree::Punct(punct)) if punct.spacing() == Spacing::Joint);
    (is_joint && is_punct(tokens.first(), ':') && is_punct(tokens.get(1), ':')).then(|| &tokens[2..])
}

/// Takes `a::b::c` or `a::b::` from the front.
fn take_path(tokens: &mut &[TokenTree]) -> Segments {
    let mut path = Vec::new();
    while let Some(name) = name_of(tokens.first()) {
        path.push(name);
        *tokens = &tokens[1..];
        let Some(rest) = after_separator(tokens) else { break };
        *tokens = rest;
    }
    path
}

/// The tokens up to the end of the first item, which is a semicolon or a block.
fn item_length(tokens: &[TokenTree]) -> usize {
    let is_block =
        |token: &TokenTree| matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
    tokens.iter().position(|token| is_block(token) || is_punct(Some(token), ';')).map_or(tokens.len(), |end| end + 1)
}

/// Tests don't count, and neither do the generated bindings, which lie outside their crate's folder.
fn starts_ignored_item(tokens: &[TokenTree]) -> bool {
    let [TokenTree::Punct(mark), TokenTree::Group(attribute), ..] = tokens else { return false };
    let text = attribute.stream().to_string().replace(' ', "");
    mark.as_char() == '#' && ["cfg(test)", "cfg(all(test,", "path="].iter().any(|start| text.starts_with(start))
}

impl Module {
    /// Reads what follows `use`, or a part of a nested group.
    fn add_use(&mut self, prefix: &[String], mut tokens: &[TokenTree]) {
        let mut path = [prefix, &take_path(&mut tokens)].concat();
        if let Some(TokenTree::Group(group)) = tokens.first() {
            let inner = Vec::from_iter(group.stream());
            for part in inner.split(|token| is_punct(Some(token), ',')).filter(|part| !part.is_empty()) {
                self.add_use(&path, part);
            }
            return;
        }
        if path.len() > 1 {
            path.pop_if(|last| last == "self");
        }
        if is_punct(tokens.first(), '*') {
            self.globs.push(path.clone());
        } else if let Some(name) = name_of(tokens.get(1)).or(path.last().cloned()) {
            self.bindings.insert(name, path.clone());
        }
        self.paths.push(path);
    }
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
}

impl Crate {
    /// `folder` holds its lib.rs.
    fn read(folder: &Path) -> Crate {
        let mut all = Crate::default();
        all.add_file(folder, &[]);
        all
    }

    fn add_file(&mut self, root: &Path, module: &[String]) {
        let stem = if module.is_empty() { "lib".to_owned() } else { module.join("/") };
        let plain = fs::read_to_string(root.join(format!("{stem}.rs")));
        let text = plain.or_else(|_| fs::read_to_string(root.join(&stem).join("mod.rs")));
        self.add_code(root, module, text.unwrap_or_else(|error| panic!("{stem}: {error}")).parse().unwrap());
    }

    fn add_code(&mut self, root: &Path, module: &[String], code: TokenStream) {
        let code = Vec::from_iter(code);
        let mut tokens = &code[..];
        self.modules.entry(module.to_vec()).or_default();
        while let Some(first) = tokens.first() {
            let own = self.modules.get_mut(module).unwrap();
            let mut length = 1;
            match (name_of(Some(first)).as_deref(), name_of(tokens.get(1))) {
                _ if starts_ignored_item(tokens) => length = item_length(tokens),
                (Some("use"), Some(_)) => {
                    length = item_length(tokens);
                    own.add_use(&[], &tokens[1..length]);
                }
                (Some("mod"), Some(name)) => {
                    length = item_length(tokens);
                    let child = [module, &[name]].concat();
                    match &tokens[2] {
                        TokenTree::Group(body) => self.add_code(root, &child, body.stream()),
                        _ => self.add_file(root, &child),
                    }
                }
                (Some("struct" | "enum" | "trait" | "type" | "fn" | "const" | "static"), Some(name)) => {
                    own.items.insert(name);
                }
                (Some(_), _) if after_separator(&tokens[1..]).is_some() => {
                    own.paths.push(take_path(&mut tokens));
                    length = 0;
                }
                _ => {
                    if let TokenTree::Group(group) = first {
                        self.add_code(root, module, group.stream());
                    }
                }
            }
            tokens = &tokens[length..];
        }
    }

    /// The module that a path names, or else the one that defines its item. A path into another crate stays where it
    /// starts. `passed` gets the modules whose re-exports it goes through.
    fn resolve(&self, from: &[String], path: &[String], passed: &mut Vec<Segments>) -> Segments {
        let Some((name, rest)) = path.split_first() else { return from.to_vec() };
        let child = [from, std::slice::from_ref(name)].concat();
        match name.as_str() {
            "crate" => self.resolve(&[], rest, passed),
            "super" => self.resolve(&from[..from.len() - 1], rest, passed),
            "self" => self.resolve(from, rest, passed),
            _ if self.modules.contains_key(&child) => self.resolve(&child, rest, passed),
            _ => {
                let Some(origin) = self.origin(from, name) else { return from.to_vec() };
                passed.push(from.to_vec());
                self.resolve(from, &[&origin, rest].concat(), passed)
            }
        }
    }

    /// The path by which a module has imported a name.
    fn origin(&self, module: &[String], name: &String) -> Option<Segments> {
        let own = &self.modules[module];
        if let Some(path) = own.bindings.get(name) {
            // `use anyhow::anyhow` leads to another crate, and not to itself.
            return (path[0] != *name).then(|| path.clone());
        }
        // The search ends, since a glob's own path is not looked for in globs.
        if own.items.contains(name) || own.globs.iter().any(|glob| glob[0] == *name) {
            return None;
        }
        let defines =
            |glob: &&Segments| self.modules[&self.resolve(module, glob, &mut Vec::new())].items.contains(name);
        own.globs.iter().find(defines).map(|glob| [glob, std::slice::from_ref(name)].concat())
    }

    fn imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (from, module) in &self.modules {
            for path in &module.paths {
                let mut reached = Vec::new();
                let last = self.resolve(from, path, &mut reached);
                reached.push(last);
                reached.retain(|to| !to.starts_with(from) && !from.starts_with(to));
                imports.extend(reached.into_iter().map(|to| Import { from: from.clone(), to, path: path.join("::") }));
            }
        }
        imports
    }

    /// Each is written as the imports that close it.
    fn circles(&self) -> Vec<String> {
        let mut graph = Graph::new();
        for import in self.imports() {
            let shared = import.from.iter().zip(&import.to).take_while(|(from, to)| from == to).count();
            let targets = graph.entry(import.from[..=shared].join("::")).or_default();
            targets.entry(import.to[..=shared].join("::")).or_insert(import.to_string());
        }
        let mut circles = Vec::new();
        let mut finished = BTreeSet::new();
        for start in graph.keys() {
            find_circles(&graph, &mut vec![start], &mut finished, &mut circles);
        }
        circles
    }

    fn imports_against(&self, layers: &[Layer]) -> BTreeSet<String> {
        let layer_of = |module: &[String]| layers.iter().find(|layer| layer.name == module[0]);
        let mut faults = BTreeSet::new();
        for module in self.modules.keys().filter(|module| module.len() == 1 && layer_of(module).is_none()) {
            faults.insert(format!("{} is in no layer", module[0]));
        }
        for import in self.imports() {
            let Some(layer) = layer_of(&import.from) else { continue };
            if import.to[0] != layer.name && !layer.may_import.iter().any(|allowed| is_within(&import.to, allowed)) {
                faults.insert(import.to_string());
            }
        }
        faults
    }
}

/// Neither module is within the other.
struct Import {
    from: Segments,
    to: Segments,
    path: String,
}

impl std::fmt::Display for Import {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} imports {} ({})", self.from.join("::"), self.to.join("::"), self.path)
    }
}

/// For each module, the siblings that it or a descendant imports, each with one such import.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// Searches depth first from the last module of `trail`.
fn find_circles<'a>(
    graph: &'a Graph,
    trail: &mut Vec<&'a String>,
    finished: &mut BTreeSet<&'a String>,
    circles: &mut Vec<String>,
) {
    let module = trail[trail.len() - 1];
    if finished.contains(module) {
        return;
    }
    for next in graph.get(module).into_iter().flat_map(BTreeMap::keys) {
        let earlier = trail.iter().position(|&passed| passed == next);
        trail.push(next);
        match earlier {
            Some(start) => {
                let imports = trail[start..].windows(2).map(|pair| graph[pair[0]][pair[1]].as_str());
                circles.push(Vec::from_iter(imports).join(", and "));
            }
            None => find_circles(graph, trail, finished, circles),
        }
        trail.pop();
    }
    finished.insert(module);
}

#[track_caller]
fn assert_none(faults: impl IntoIterator<Item = String>) {
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    assert_none(
        ["src", "src/runtime", "src/capture", "src/node"]
            .iter()
            .flat_map(|root| Crate::read(&repository(root)).circles()),
    );
}

#[test]
fn imports_follow_the_layers() {
    assert_none(Crate::read(&repository("src")).imports_against(READING_LAYERS));
    assert_none(Crate::read(&repository("src/runtime")).imports_against(RUNTIME_LAYERS));
}

#[test]
fn the_model_knows_neither_files_nor_the_command_line() {
    let all = Crate::read(&repository("src"));
    let mut faults = Vec::new();
    for (name, module) in all.modules.iter().filter(|(name, _)| is_within(name, "model")) {
        let forbidden = module.paths.iter().filter(|path| is_within(path, "clap") || is_within(path, "std::fs"));
        faults.extend(forbidden.map(|path| format!("{} imports {}", name.join("::"), path.join("::"))));
    }
    assert!(all.modules.contains_key(&vec!["model".to_owned()]));
    assert_none(faults);
}

#[test]
fn a_planted_circle_and_a_planted_import_against_the_layers_are_found() {
    let job = Job::new();
    job.put("lib.rs", "mod base; mod record; mod stray {}");
    job.put("base.rs", "pub fn warn() { println!(\"{}\", crate::record::LIMIT); }");
    job.put("record/mod.rs", "mod drain; mod queue; mod ring; pub use ring::*; pub const LIMIT: u8 = 1;");
    job.put("record/drain.rs", "use super::{LIMIT, queue::{self as waiting}, Ring}; pub struct Drain;");
    job.put("record/ring.rs", "pub struct Ring(crate::record::drain::Drain);");
    job.put(
        "record/queue.rs",
        "// super::drain::Drain\nuse super::LIMIT; #[cfg(test)] mod tests { use crate::record::drain; }",
    );
    let planted = Crate::read(&job.capture());
    assert_eq!(
        planted.circles(),
        [
            "record::drain imports record::ring (super::Ring), and record::ring imports record::drain (crate::record::drain::Drain)"
        ]
    );
    assert_eq!(
        Vec::from_iter(planted.imports_against(RUNTIME_LAYERS)),
        ["base imports record (crate::record::LIMIT)", "stray is in no layer"]
    );
}
