//! The memory that a kernel works on, and its types of elements.

/// An address that came from a launch's arguments. CUDA's contract makes it valid for what the kernel does with it,
/// and all the `unsafe` here relies on that.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(usize);

impl Address {
    pub unsafe fn new(address: usize) -> Address {
        Address(address)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn plus(self, bytes: usize) -> Address {
        Address(self.0 + bytes)
    }

    pub fn read<T: Copy>(self) -> T {
        // SAFETY: see `Address`.
        unsafe { (self.0 as *const T).read_unaligned() }
    }

    /// Of an array that starts here.
    pub fn element<T: Copy>(self, index: usize) -> T {
        self.plus(index * size_of::<T>()).read()
    }

    fn write<T>(self, value: T) {
        // SAFETY: see `Address`.
        unsafe { (self.0 as *mut T).write_unaligned(value) }
    }

    pub fn copy_from(self, source: Address, bytes: usize) {
        // SAFETY: see `Address`.
        unsafe { std::ptr::copy(source.0 as *const u8, self.0 as *mut u8, bytes) }
    }
}

/// The values are those of `c10::ScalarType`.
#[derive(Clone, Copy, PartialEq)]
pub enum Dtype {
    Byte = 0,
    Char = 1,
    Short = 2,
    Int = 3,
    Long = 4,
    Float = 6,
    Double = 7,
    Bool = 11,
    BFloat16 = 15,
}

const CXX_NAMES: [(Dtype, &str); 12] = [
    (Dtype::Byte, "unsigned char"),
    (Dtype::Char, "char"),
    (Dtype::Char, "signed char"),
    (Dtype::Short, "short"),
    (Dtype::Int, "int"),
    (Dtype::Int, "unsigned int"),
    (Dtype::Long, "long"),
    (Dtype::Long, "unsigned long"),
    (Dtype::Float, "float"),
    (Dtype::Double, "double"),
    (Dtype::Bool, "bool"),
    (Dtype::BFloat16, "c10::BFloat16"),
];

impl Dtype {
    pub fn named(name: &str) -> Option<Dtype> {
        CXX_NAMES.iter().find(|(_, known)| *known == name).map(|(dtype, _)| *dtype)
    }

    pub fn from_code(code: u8) -> Option<Dtype> {
        CXX_NAMES.iter().map(|(dtype, _)| *dtype).find(|dtype| *dtype as u8 == code)
    }

    pub fn size(self) -> usize {
        match self {
            Dtype::Byte | Dtype::Char | Dtype::Bool => 1,
            Dtype::Short | Dtype::BFloat16 => 2,
            Dtype::Int | Dtype::Float => 4,
            Dtype::Long | Dtype::Double => 8,
        }
    }

    /// The type in which PyTorch computes with this one.
    pub fn for_arithmetic(self) -> Dtype {
        if self == Dtype::BFloat16 { Dtype::Float } else { self }
    }

    pub fn load(self, address: Address) -> f64 {
        match self {
            Dtype::Byte | Dtype::Bool => address.read::<u8>().into(),
            Dtype::Char => address.read::<i8>().into(),
            Dtype::Short => address.read::<i16>().into(),
            Dtype::Int => address.read::<i32>().into(),
            Dtype::Long => address.read::<i64>() as f64,
            Dtype::Float => address.read::<f32>().into(),
            Dtype::Double => address.read(),
            Dtype::BFloat16 => f32::from_bits(u32::from(address.read::<u16>()) << 16).into(),
        }
    }

    pub fn store(self, address: Address, value: f64) {
        match self {
            Dtype::Bool => address.write(value != 0.0),
            Dtype::Byte | Dtype::Char => address.write(value as i64 as u8),
            Dtype::Short => address.write(value as i64 as i16),
            Dtype::Int => address.write(value as i64 as i32),
            Dtype::Long => address.write(value as i64),
            Dtype::Float => address.write(value as f32),
            Dtype::Double => address.write(value),
            Dtype::BFloat16 => address.write(to_bfloat16(value as f32)),
        }
    }
}

/// Keeps the upper half of the bits, and rounds to the nearest even.
fn to_bfloat16(value: f32) -> u16 {
    let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
    ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

/// Elements that lie side by side.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub address: Address,
    pub dtype: Dtype,
}

impl Tensor {
    pub fn get(self, index: usize) -> f64 {
        self.dtype.load(self.address.plus(index * self.dtype.size()))
    }

    pub fn set(self, index: usize, value: f64) {
        self.dtype.store(self.address.plus(index * self.dtype.size()), value);
    }

    /// For a tensor that the caller may leave out.
    pub fn get_or(self, index: usize, default: f64) -> f64 {
        if self.address.is_null() { default } else { self.get(index) }
    }

    /// For a tensor that the caller may leave out.
    pub fn set_if_wanted(self, index: usize, value: f64) {
        if !self.address.is_null() {
            self.set(index, value);
        }
    }
}
