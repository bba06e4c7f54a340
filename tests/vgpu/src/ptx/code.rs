//! Parsed PTX.

/// One register of a warp.
pub type Row = [u64; 32];

/// Registers that every function has, ahead of its own.
pub mod special {
    pub const ZERO: u32 = 0;
    pub const THREAD: u32 = 1;
    pub const THREADS: u32 = 2;
    pub const BLOCK: u32 = 3;
    pub const BLOCKS: u32 = 4;
    pub const LANE: u32 = 5;
    /// Where the lane's local variables and call parameters are.
    pub const LOCALS: u32 = 6;
    /// Where the kernel's arguments are.
    pub const ARGUMENTS: u32 = 7;
    pub const TIMER: u32 = 8;
    pub const SINK: u32 = 9;
    /// A mask of the lanes before this one.
    pub const LOWER_LANES: u32 = 10;
    /// The halves of the address at which a cooperative grid keeps its barrier.
    pub const GRID_HIGH: u32 = 11;
    pub const GRID_LOW: u32 = 12;
    pub const COUNT: u32 = 13;
}

/// A register plus a constant. That covers immediates, addresses and symbols too.
#[derive(Clone, Copy, Default)]
pub struct Operand {
    pub register: u32,
    pub offset: u64,
    /// For a predicate.
    pub negated: bool,
}

impl Operand {
    pub fn at(register: u32, offset: u64) -> Operand {
        Operand { register, offset, negated: false }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Type {
    pub bits: u32,
    pub signed: bool,
    pub float: bool,
}

impl Type {
    pub fn parse(word: &str) -> Option<Type> {
        if word == "pred" {
            return Some(Type { bits: 1, ..Type::default() });
        }
        let (kind, bits) = word.split_at_checked(1)?;
        "busf".contains(kind).then_some(Type { bits: bits.parse().ok()?, signed: kind == "s", float: kind == "f" })
    }

    /// Widens the type's bits of `value` to 64. Registers hold rubbish above their width, so readers do this.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits;
        if self.signed { ((value << spare) as i64 >> spare) as u64 } else { value << spare >> spare }
    }
}

/// Declares an enum whose variants are PTX's words.
macro_rules! words {
    ($name:ident: $($word:ident)*) => {
        #[derive(Clone, Copy, PartialEq)]
        #[allow(non_camel_case_types)]
        pub enum $name { $($word),* }

        impl $name {
            pub fn parse(text: &str) -> Option<$name> {
                $(if text.eq_ignore_ascii_case(stringify!($word)) { return Some($name::$word); })*
                None
            }
        }
    };
}

words!(Opcode: Add Sub Mul Mad Fma Div Rem Min Max Neg Abs And Or Xor Not Lop3 Shl Shr Shf Bfi Bfe Bfind Brev Clz Popc Prmt
    Setp Selp Mov Cvt Cvta Ld St Atom Red Fence Membar Nanosleep Bra Call Ret Exit Bar Barrier Vote
    Shfl Match Elect Activemask Isspacep Cp Mbarrier Griddepcontrol Lacking);

words!(Modifier: Shared To Hi Wide Volatile Relaxed Acquire Warp Red Arrive All Any Ballot Shiftamt L Clamp
    Eq Ne Lt Le Gt Ge Add Inc Max Or And Popc Idx Up Down Bfly Bf16 Try_wait
    // Known, and of no consequence here.
    Global Local Param Const Nc Lo Rn R Wrap Uni Sync Aligned V2 V4 Cta Gl Gpu Sys Sc Acq_rel Release);

pub struct Instruction {
    pub opcode: Opcode,
    pub modifiers: u64,
    pub kind: Type,
    /// The second type, which `cvt` has.
    pub source_kind: Type,
    pub guard: Option<Operand>,
    /// Vectors are flattened. A branch has its target here, and a call its result, callee and arguments.
    pub operands: Vec<Operand>,
    /// How many of them the first operand gave.
    pub results: usize,
    pub text: &'static str,
}

impl Instruction {
    #[inline(always)]
    pub fn has(&self, modifier: Modifier) -> bool {
        self.modifiers >> modifier as u32 & 1 != 0
    }

    /// Whether it is a load that can see what another thread has just stored.
    #[inline(always)]
    pub fn polls(&self) -> bool {
        self.opcode == Opcode::Ld
            && (self.has(Modifier::Volatile) || self.has(Modifier::Relaxed) || self.has(Modifier::Acquire))
    }
}

/// A parameter's place among the locals or the kernel's arguments.
#[derive(Clone, Copy)]
pub struct Slot {
    pub offset: usize,
    pub size: usize,
}

pub struct Function {
    pub name: &'static str,
    /// Counts the functions of the process from 0.
    pub index: usize,
    pub code: Vec<Instruction>,
    pub registers: u32,
    pub locals_size: usize,
    pub parameters: Vec<Slot>,
    pub result: Option<Slot>,
}

/// The set lanes of a mask, lowest first.
#[inline(always)]
pub fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize & 31);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
