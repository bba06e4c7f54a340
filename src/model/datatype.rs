//! The one table that describes data types.

pub struct Datatype {
    /// As every output calls it.
    pub name: &'static str,
    pub bytes: u64,
    /// Its `ncclDataType_t`, if NCCL has the type.
    nccl_number: Option<u8>,
    /// The spellings in PyTorch's traces and dumps, the usual one first.
    pub torch_names: &'static [&'static str],
}

#[rustfmt::skip]
static TABLE: [Datatype; 15] = [
    Datatype { name: "float32",    bytes: 4, nccl_number: Some(7),  torch_names: &["Float"] },
    Datatype { name: "bfloat16",   bytes: 2, nccl_number: Some(9),  torch_names: &["BFloat16", "c10::BFloat16"] },
    Datatype { name: "float16",    bytes: 2, nccl_number: Some(6),  torch_names: &["Half", "c10::Half"] },
    Datatype { name: "float64",    bytes: 8, nccl_number: Some(8),  torch_names: &["Double"] },
    Datatype { name: "int64",      bytes: 8, nccl_number: Some(4),  torch_names: &["Long", "long int"] },
    Datatype { name: "int32",      bytes: 4, nccl_number: Some(2),  torch_names: &["Int"] },
    Datatype { name: "int16",      bytes: 2, nccl_number: None,     torch_names: &["Short", "short int"] },
    Datatype { name: "int8",       bytes: 1, nccl_number: Some(0),  torch_names: &["Char", "signed char"] },
    Datatype { name: "uint8",      bytes: 1, nccl_number: Some(1),  torch_names: &["Byte", "unsigned char"] },
    Datatype { name: "bool",       bytes: 1, nccl_number: None,     torch_names: &["Bool"] },
    Datatype { name: "float8e4m3", bytes: 1, nccl_number: Some(10), torch_names: &["Float8_e4m3fn", "c10::Float8_e4m3fn", "Float8_e4m3fnuz"] },
    Datatype { name: "float8e5m2", bytes: 1, nccl_number: Some(11), torch_names: &["Float8_e5m2", "c10::Float8_e5m2", "Float8_e5m2fnuz"] },
    Datatype { name: "complex64",  bytes: 8, nccl_number: None,     torch_names: &["ComplexFloat"] },
    Datatype { name: "uint32",     bytes: 4, nccl_number: Some(3),  torch_names: &["UInt32"] },
    Datatype { name: "uint64",     bytes: 8, nccl_number: Some(5),  torch_names: &["UInt64"] },
];

/// By our name or by one of PyTorch's, in any letter case.
pub fn named(name: &str) -> Option<&'static Datatype> {
    TABLE.iter().find(|datatype| {
        datatype.name.eq_ignore_ascii_case(name)
            || datatype.torch_names.iter().any(|torch_name| torch_name.eq_ignore_ascii_case(name))
    })
}

pub fn of_nccl(number: u8) -> Option<&'static Datatype> {
    TABLE.iter().find(|datatype| datatype.nccl_number == Some(number))
}
