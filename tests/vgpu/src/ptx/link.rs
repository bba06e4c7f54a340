//! Resolves symbols across a binary's PTX units. A packaged NCCL has 69 MB of them and a test needs four, so a
//! unit is read when one of its symbols is wanted, and a function when it is first called.

use super::code::Function;
use super::parse;
use super::tokens::{Declaration, Tokens, number};
use crate::fatbin;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, OnceLock};

/// Static shared variables lie below this offset, and dynamic shared memory from it on.
pub const DYNAMIC_SHARED: usize = 96 << 10;

type Units = Box<dyn FnOnce() -> Vec<Unit> + Send>;

/// The device code of one binary.
pub struct Program {
    units: LazyLock<Vec<Unit>, Units>,
    addresses: Mutex<Addresses>,
}

#[derive(Default)]
struct Addresses {
    /// By name and, for a symbol that is private to it, unit.
    known: HashMap<(&'static str, Option<usize>), u64>,
    shared_size: usize,
}

struct Unit {
    text: &'static str,
    items: OnceLock<HashMap<&'static str, Item>>,
}

#[derive(Clone, Copy)]
struct Item {
    /// From the word that gives the item's kind.
    tokens: Tokens,
    public: bool,
    defined: bool,
}

/// One unit's view of the program.
#[derive(Clone, Copy)]
pub struct Scope {
    program: &'static Program,
    unit: usize,
}

/// What a function pointer points to.
pub struct Callee {
    scope: Scope,
    name: &'static str,
    function: OnceLock<&'static Function>,
}

impl Callee {
    pub fn function(&self) -> &'static Function {
        self.function.get_or_init(|| self.scope.function(self.name))
    }
}

impl Unit {
    fn new(text: String) -> Unit {
        Unit { text: text.leak(), items: OnceLock::new() }
    }

    fn item(&self, name: &str) -> Option<(&'static str, Item)> {
        self.items.get_or_init(|| index(self.text)).get_key_value(name).map(|(name, item)| (*name, *item))
    }

    /// Whether this unit may define `name`, judged without reading all of it.
    fn mentions_outside_extern(&self, name: &str) -> bool {
        memchr::memmem::find_iter(self.text.as_bytes(), name).take(8).any(|at| {
            !self.text[..at].rsplit('\n').next().is_some_and(|line| line.contains(".extern") || !line.contains(" ."))
        })
    }
}

fn index(text: &'static str) -> HashMap<&'static str, Item> {
    let mut items = HashMap::new();
    let mut tokens = Tokens::new(text);
    tokens.skip_past(".address_size");
    tokens.take();
    while !tokens.peek(0).is_empty() {
        let external = tokens.eat(".extern");
        let public = external || tokens.eat(".visible") || tokens.eat(".weak");
        let (start, mut head) = (tokens, tokens);
        let has_body = tokens.skip_item();
        let (name, defined) = match head.take() {
            ".func" | ".entry" => {
                if head.eat("(") {
                    head.skip_past(")");
                }
                (head.take(), has_body)
            }
            ".shared" | ".global" | ".const" => (head.declaration().name, !external),
            other => lacks!("the PTX directive {other}"),
        };
        if defined || !items.contains_key(name) {
            items.insert(name, Item { tokens: start, public, defined });
        }
    }
    items
}

impl Program {
    pub fn from_text(text: String) -> &'static Program {
        Program::new(Box::new(|| vec![Unit::new(text)]))
    }

    pub fn from_fatbin(wrapper: &'static fatbin::Wrapper) -> &'static Program {
        let address = std::ptr::from_ref(wrapper) as usize;
        // SAFETY: the wrapper is the one that nvcc's registration code passed.
        Program::new(Box::new(move || {
            unsafe { fatbin::units(&*(address as *const _)) }.into_iter().map(Unit::new).collect()
        }))
    }

    fn new(units: Units) -> &'static Program {
        Box::leak(Box::new(Program { units: LazyLock::new(units), addresses: Mutex::default() }))
    }

    pub fn kernel(&'static self, name: &str) -> &'static Function {
        static LOADED: Mutex<Vec<(usize, &'static Function)>> = Mutex::new(Vec::new());
        let this = std::ptr::from_ref(self) as usize;
        let mut loaded = LOADED.lock().unwrap();
        if let Some((_, function)) = loaded.iter().find(|(program, function)| *program == this && function.name == name)
        {
            return function;
        }
        let function = self.definer(name).function(name);
        loaded.push((this, function));
        function
    }

    /// The address of a variable in global or constant memory.
    pub fn variable(&'static self, name: &str) -> Option<usize> {
        let unit = self.units.iter().position(|unit| unit.text.contains(name) && unit.item(name).is_some())?;
        Scope { program: self, unit }.symbol(name).map(|address| address as usize)
    }

    fn definer(&'static self, name: &str) -> Scope {
        let defines =
            |unit: &Unit| unit.mentions_outside_extern(name) && unit.item(name).is_some_and(|(_, item)| item.defined);
        let unit = self.units.iter().position(defines);
        Scope { program: self, unit: unit.unwrap_or_else(|| lacks!("no PTX for compute_80 or older defines {name}")) }
    }
}

impl Scope {
    fn item(self, name: &str) -> Option<(&'static str, Item)> {
        self.program.units[self.unit].item(name)
    }

    fn definition(self, name: &str) -> (Scope, Tokens) {
        match self.item(name) {
            Some((_, item)) if item.defined => (self, item.tokens),
            _ => self.program.definer(name).definition(name),
        }
    }

    fn function(self, name: &str) -> &'static Function {
        let (scope, tokens) = self.definition(name);
        Box::leak(Box::new(parse::function(scope, tokens)))
    }

    /// The value of a symbol: an address, an offset in shared memory, or the address of a [`Callee`].
    pub fn symbol(self, name: &str) -> Option<u64> {
        let (name, item) = self.item(name)?;
        let key = (name, (!item.public).then_some(self.unit));
        if let Some(&address) = self.program.addresses.lock().unwrap().known.get(&key) {
            return Some(address);
        }
        let mut tokens = item.tokens;
        let address = match tokens.take() {
            ".shared" => self.shared(&tokens.declaration()),
            ".func" | ".entry" => {
                Box::into_raw(Box::new(Callee { scope: self, name, function: OnceLock::new() })) as u64
            }
            _ => {
                let (scope, tokens) = self.definition(name);
                scope.global(tokens)
            }
        };
        Some(*self.program.addresses.lock().unwrap().known.entry(key).or_insert(address))
    }

    pub fn shared(self, variable: &Declaration) -> u64 {
        if variable.size == 0 {
            return DYNAMIC_SHARED as u64;
        }
        let used = &mut self.program.addresses.lock().unwrap().shared_size;
        let offset = *used;
        *used += variable.size.next_multiple_of(16);
        if *used > DYNAMIC_SHARED {
            lacks!("room for the shared variable {}", variable.name);
        }
        offset as u64
    }

    fn global(self, mut tokens: Tokens) -> u64 {
        let variable = tokens.declaration();
        let mut bytes = Vec::new();
        loop {
            let value = match tokens.take() {
                ";" => break,
                "=" | "{" | "}" | "," => continue,
                word => self.symbol(word).unwrap_or_else(|| number(word)),
            };
            bytes.extend_from_slice(&value.to_le_bytes()[..variable.element]);
        }
        let memory = vec![0u128; variable.size.max(bytes.len()) / 16 + 1].leak().as_mut_ptr().cast::<u8>();
        // SAFETY: the allocation is larger than `bytes`.
        unsafe { std::ptr::copy(bytes.as_ptr(), memory, bytes.len()) };
        memory as u64
    }
}
