//! C++ types as a demangled name spells them, and the objects of those types that kernels are passed.

use super::offsets::Offsets;
use super::tensor::{Address, Dtype};

/// What nvcc wraps a lambda in. The template arguments are three flags, a tag, the signature and the captures.
const HOST_DEVICE_LAMBDA: &str = "__nv_hdl_wrapper_t";
/// For a lambda that only runs on the device, they are a tag and the captures.
const DEVICE_LAMBDA: &str = "__nv_dl_wrapper_t";

#[derive(Clone, Copy)]
pub struct Type(&'static str);

pub struct Lambda {
    /// The function that it is written in.
    pub function: Type,
    /// Counts the lambdas of that function from 1.
    pub number: usize,
    /// Such as `float (float, bool)`.
    pub signature: Option<Type>,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: usize,
    pub alignment: usize,
}

impl Type {
    /// Leaves out the return type and the usual namespaces. The text is kept for good.
    pub fn of_kernel(name: &str) -> Type {
        let mut name = name.trim_start_matches("void ").to_owned();
        for noise in ["at::native::", "(anonymous namespace)::", " const"] {
            name = name.replace(noise, "");
        }
        Type(name.leak())
    }

    pub fn text(self) -> &'static str {
        self.0
    }

    /// Without namespaces and arguments.
    pub fn name(self) -> &'static str {
        let path = self.0.split(['<', '(']).next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or_default().trim()
    }

    /// Those in its first pair of brackets: a template's arguments, or the parameters of a signature.
    pub fn arguments(self) -> Vec<Type> {
        let mut arguments = Vec::new();
        let Some(open) = self.0.find(['<', '(']) else { return arguments };
        let mut start = open + 1;
        let mut depth = 0;
        for (at, character) in self.0.char_indices().skip(open) {
            if depth == 1 && matches!(character, ',' | '>' | ')') {
                arguments.push(Type(self.0[start..at].trim()));
                start = at + 1;
            }
            match character {
                '<' | '(' => depth += 1,
                '>' | ')' if depth == 1 => break,
                '>' | ')' => depth -= 1,
                _ => {}
            }
        }
        arguments
    }

    pub fn argument(self, index: usize) -> Option<Type> {
        self.arguments().get(index).copied()
    }

    /// Of a constant such as `4ul` or `(NormType)1`.
    pub fn number(self) -> Option<usize> {
        self.0.rsplit(')').next()?.trim_end_matches(['u', 'l']).parse().ok()
    }

    pub fn is_true(self) -> bool {
        self.0 == "true"
    }

    /// Enumerations count as integers.
    pub fn dtype(self) -> Option<Dtype> {
        match self.name() {
            "ClampLimits" | "OpType" | "EqOpType" => Some(Dtype::Int),
            "ScalarType" => Some(Dtype::Byte),
            _ => Dtype::named(self.0),
        }
    }

    /// Of a signature.
    pub fn result(self) -> Option<Dtype> {
        Dtype::named(self.0.split('(').next()?.trim())
    }

    pub fn lambda(self) -> Option<Lambda> {
        let (tag, signature) = match self.name() {
            HOST_DEVICE_LAMBDA => (self.argument(3)?, self.argument(4)),
            DEVICE_LAMBDA => (self.argument(0)?, None),
            _ => return None,
        };
        // The function is spelt `&name`, or `&(void name<...>(...))` if it is a template.
        let function = Type(tag.argument(1)?.0.trim_start_matches(['&', '(']).trim_start_matches("void "));
        Some(Lambda { function, number: tag.arguments().last()?.number()?, signature })
    }

    fn for_arithmetic(self) -> Type {
        if self.dtype() == Some(Dtype::BFloat16) { Type("float") } else { self }
    }

    /// The types of its members. A struct that isn't listed here has none, or is of no use to any kernel that we know.
    fn members(self) -> Option<Vec<Type>> {
        let arguments = self.arguments();
        Some(match self.name() {
            DEVICE_LAMBDA => arguments[1..].to_vec(),
            // Unless it converts to a function pointer, it ends with a pointer to the host's copy of the lambda.
            HOST_DEVICE_LAMBDA if arguments[1].is_true() => Vec::new(),
            HOST_DEVICE_LAMBDA => [&arguments[5..], &[Type("void*")]].concat(),
            "array" => vec![arguments[0]; arguments[1].number()?],
            "FillFunctor" => vec![arguments[0]],
            "CUDAFunctor_add" => vec![arguments[0].for_arithmetic()],
            "CUDAFunctorOnSelf_add" | "CUDAFunctorOnOther_add" => vec![arguments[0].for_arithmetic(); 2],
            "CompareFunctor" | "CompareEqFunctor" => vec![Type("int")],
            "BinaryFunctor" => vec![arguments[3]],
            "AUnaryFunctor" => vec![arguments[3], arguments[3].parameter(0)?],
            "BUnaryFunctor" => vec![arguments[3], arguments[3].parameter(1)?],
            "func_wrapper_t" => vec![arguments[1]],
            "MeanOps" => vec![arguments[2]],
            "NormOps" => vec![arguments[1]],
            "WelfordOps" => vec![arguments[1], Type("bool")],
            _ => Vec::new(),
        })
    }

    /// Of a lambda, or of a functor whose parameters all have the type of its template argument.
    pub fn parameter(self, index: usize) -> Option<Type> {
        match self.lambda() {
            Some(lambda) => lambda.signature?.argument(index),
            None => self.argument(0),
        }
    }

    pub fn layout(self) -> Option<Layout> {
        if self.0.ends_with('*') {
            return Some(Layout { size: size_of::<usize>(), alignment: size_of::<usize>() });
        }
        if let Some(dtype) = self.dtype() {
            return Some(Layout { size: dtype.size(), alignment: dtype.size() });
        }
        if self.name() == "OffsetCalculator" {
            return Some(Layout { size: Offsets::size(self.argument(0)?.number()?), alignment: 4 });
        }
        let mut whole = Layout { size: 0, alignment: 1 };
        for member in self.members()? {
            whole.append(member.layout()?);
        }
        whole.size = whole.size.max(1).next_multiple_of(whole.alignment);
        Some(whole)
    }
}

impl Layout {
    /// Adds a member to a struct, and returns its offset.
    pub fn append(&mut self, member: Layout) -> usize {
        let offset = self.size.next_multiple_of(member.alignment);
        self.size = offset + member.size;
        self.alignment = self.alignment.max(member.alignment);
        offset
    }
}

#[derive(Clone, Copy)]
pub struct Object {
    pub of: Type,
    pub address: Address,
}

impl Object {
    pub fn members(self) -> Option<Vec<Object>> {
        let mut whole = Layout { size: 0, alignment: 1 };
        let mut members = Vec::new();
        for member in self.of.members()? {
            members.push(Object { of: member, address: self.address.plus(whole.append(member.layout()?)) });
        }
        Some(members)
    }

    /// Every number in it, in the order of its members.
    pub fn numbers(self) -> Option<Vec<f64>> {
        if let Some(dtype) = self.of.dtype() {
            return Some(vec![dtype.load(self.address)]);
        }
        let mut numbers = Vec::new();
        for member in self.members()? {
            numbers.extend(member.numbers()?);
        }
        Some(numbers)
    }
}
