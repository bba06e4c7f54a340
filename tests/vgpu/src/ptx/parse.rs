//! Parses one function. An instruction that the interpreter lacks is kept, and fails if it is ever reached.

use super::code::{Function, Instruction, Modifier, Opcode, Operand, Slot, Type, special};
use super::link::Scope;
use super::tokens::{Tokens, number};
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

struct Parser {
    scope: Scope,
    tokens: Tokens,
    names: HashMap<&'static str, Operand>,
    registers: u32,
    locals_size: usize,
    arguments_size: usize,
}

pub fn function(scope: Scope, mut tokens: Tokens) -> Function {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let base = if tokens.take() == ".entry" { special::ARGUMENTS } else { special::LOCALS };
    let register = |index| Operand::at(index, 0);
    let names = HashMap::from([
        ("%tid.x", register(special::THREAD)),
        ("%ntid.x", register(special::THREADS)),
        ("%ctaid.x", register(special::BLOCK)),
        ("%nctaid.x", register(special::BLOCKS)),
        ("%laneid", register(special::LANE)),
        ("%globaltimer", register(special::TIMER)),
        ("%clock64", register(special::TIMER)),
        ("%clock64", register(special::TIMER)),
        ("%lanemask_lt", register(special::LOWER_LANES)),
        ("%envreg1", register(special::GRID_HIGH)),
        ("%envreg2", register(special::GRID_LOW)),
        ("_", register(special::SINK)),
        ("WARP_SZ", Operand::at(special::ZERO, 32)),
    ]);
    let mut parser = Parser { scope, tokens, names, registers: special::COUNT, locals_size: 0, arguments_size: 0 };
    let result = parser.parameters(base).pop();
    let name = parser.tokens.take();
    let parameters = parser.parameters(base);
    parser.tokens.skip_past("{");
    let code = parser.body();
    let Parser { registers, locals_size, .. } = parser;
    let index = COUNT.fetch_add(1, Ordering::Relaxed);
    Function { name, index, code, registers, locals_size: locals_size.next_multiple_of(16), parameters, result }
}

impl Parser {
    fn parameters(&mut self, base: u32) -> Vec<Slot> {
        let mut slots = Vec::new();
        if self.tokens.eat("(") {
            while !self.tokens.eat(")") {
                slots.push(self.variable(base));
                self.tokens.eat(",");
            }
        }
        slots
    }

    fn variable(&mut self, base: u32) -> Slot {
        let declared = self.tokens.declaration();
        let used = if base == special::LOCALS { &mut self.locals_size } else { &mut self.arguments_size };
        let offset = used.next_multiple_of(declared.align);
        *used = offset + declared.size;
        self.names.insert(declared.name, Operand::at(base, offset as u64));
        Slot { offset, size: declared.size }
    }

    fn body(&mut self) -> Vec<Instruction> {
        let mut code: Vec<Instruction> = Vec::new();
        let mut labels = HashMap::new();
        let mut branches = Vec::new();
        // Where each open brace came. Inline assembly may repeat a label within braces of its own.
        let mut scopes = vec![usize::MAX];
        while let Some(&scope) = scopes.last() {
            match self.tokens.peek(0) {
                "{" | "}" => match self.tokens.take() {
                    "{" => scopes.push(code.len()),
                    _ => drop(scopes.pop()),
                },
                ";" => drop(self.tokens.take()),
                ".local" | ".param" => drop(self.variable(special::LOCALS)),
                ".shared" => {
                    let declared = self.tokens.declaration();
                    self.names.insert(declared.name, Operand::at(special::ZERO, self.scope.shared(&declared)));
                }
                ".reg" if self.tokens.peek(3) != "<" => {
                    // Inline assembly names its registers one by one.
                    for name in std::iter::repeat_with(|| self.tokens.take()).take_while(|&word| word != ";") {
                        self.names.insert(name, Operand::at(self.registers, 0));
                        self.registers += u32::from(name != "," && !name.starts_with('.'));
                    }
                }
                word if word.starts_with('.') => self.tokens.skip_past(";"),
                _ if self.tokens.peek(1) == ":" && self.tokens.peek(2) != ":" => {
                    let label = self.tokens.take();
                    labels.extend([((label, Some(scope)), code.len()), ((label, None), code.len())]);
                    self.tokens.take();
                }
                _ => {
                    let guard = self.tokens.eat("@").then(|| self.value());
                    let mut instruction = decode(self.tokens.take(), guard);
                    match instruction.opcode {
                        Opcode::Bra => branches.push((code.len(), self.tokens.take(), scope)),
                        Opcode::Call => self.call(&mut instruction),
                        Opcode::Lacking => self.tokens.skip_past(";"),
                        _ => self.operands(&mut instruction),
                    }
                    code.push(instruction);
                }
            }
        }
        for (at, label, scope) in branches {
            let target = labels.get(&(label, Some(scope))).unwrap_or(&labels[&(label, None)]);
            code[at].operands.push(Operand::at(special::ZERO, *target as u64));
        }
        code.push(decode("ret", None));
        code
    }

    fn call(&mut self, instruction: &mut Instruction) {
        instruction.operands = self.list("(", ")");
        instruction.results = instruction.operands.len();
        self.tokens.eat(",");
        instruction.operands.push(self.value());
        self.tokens.eat(",");
        instruction.operands.extend(self.list("(", ")"));
        self.tokens.skip_past(";");
    }

    fn operands(&mut self, instruction: &mut Instruction) {
        while !self.tokens.eat(";") {
            if self.tokens.peek(0) == "{" {
                instruction.operands.extend(self.list("{", "}"));
            } else if self.tokens.eat("[") {
                let mut address = self.value();
                if self.tokens.eat("+") {
                    address.offset = address.offset.wrapping_add(self.value().offset);
                }
                self.tokens.take();
                instruction.operands.push(address);
            } else {
                instruction.operands.push(self.value());
            }
            if self.tokens.eat("|") {
                instruction.operands.push(self.value());
            }
            if instruction.results == 0 {
                instruction.results = instruction.operands.len();
            }
            self.tokens.eat(",");
        }
    }

    fn list(&mut self, open: &str, close: &str) -> Vec<Operand> {
        let mut values = Vec::new();
        if self.tokens.eat(open) {
            while !self.tokens.eat(close) {
                values.push(self.value());
                self.tokens.eat(",");
            }
        }
        values
    }

    fn value(&mut self) -> Operand {
        let (negated, minus) = (self.tokens.eat("!"), self.tokens.eat("-"));
        let word = self.tokens.take();
        let constant = |value| Operand::at(special::ZERO, value);
        let operand = if word.starts_with(|c: char| c.is_ascii_digit()) {
            constant(if minus { number(word).wrapping_neg() } else { number(word) })
        } else if let Some(&known) = self.names.get(word) {
            known
        } else if let Some(address) = self.scope.symbol(word) {
            constant(address)
        } else if let Some((name, "y" | "z")) = word.split_once('.') {
            // Launches have one dimension, so in the others a size is 1 and an index 0.
            constant(name.starts_with("%n").into())
        } else if word.starts_with('%') && !is_own_register(word) {
            lacks!("the PTX operand {word}")
        } else {
            self.registers += 1;
            *self.names.entry(word).or_insert(Operand::at(self.registers - 1, 0))
        };
        Operand { negated, ..operand }
    }
}

/// Whether nvcc would give this name to a register, as opposed to it being one of PTX's special ones.
fn is_own_register(word: &str) -> bool {
    ["%p", "%r", "%rs", "%rd", "%f", "%fd", "%SP", "%SPL"]
        .contains(&word.trim_end_matches(|c: char| c.is_ascii_digit()))
}

fn decode(text: &'static str, guard: Option<Operand>) -> Instruction {
    let mut words = text.split('.');
    let mut opcode = words.next().and_then(Opcode::parse).unwrap_or(Opcode::Lacking);
    let (mut modifiers, mut types) = (0, Vec::new());
    for word in words {
        // What follows `::` narrows a word. There are no clusters and no caches here.
        let word = word.split("::").next().unwrap_or(word);
        match (Type::parse(word), Modifier::parse(word)) {
            (Some(kind), _) => types.push(kind),
            (_, Some(modifier)) => modifiers |= 1 << modifier as u32,
            _ if matches!(word, "L1" | "L2") => {}
            // `bulk` goes by the text of the first two, and the others have one meaning here.
            _ if matches!(opcode, Opcode::Cp | Opcode::Mbarrier | Opcode::Fence | Opcode::Griddepcontrol) => {}
            _ => opcode = Opcode::Lacking,
        }
    }
    let [kind, source_kind] = [0, 1].map(|index| types.get(index).copied().unwrap_or_default());
    let known_for_floats = match opcode {
        Opcode::Ld | Opcode::St | Opcode::Mov | Opcode::Selp => true,
        Opcode::Add | Opcode::Sub | Opcode::Mul | Opcode::Fma | Opcode::Min | Opcode::Max => {
            matches!(kind.bits, 32 | 64)
        }
        _ => text == "cvt.rn.bf16.f32",
    };
    let has_bfloat16 = modifiers >> Modifier::Bf16 as u32 & 1 != 0;
    if ((kind.float || source_kind.float) && !known_for_floats) || (has_bfloat16 && text != "cvt.rn.bf16.f32") {
        opcode = Opcode::Lacking;
    }
    Instruction { opcode, modifiers, kind, source_kind, guard, operands: Vec::new(), results: 0, text }
}
