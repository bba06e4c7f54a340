//! What an element-wise kernel computes for each element.

use super::cxx::Object;
use super::tensor::Dtype;
use std::f64::consts::{FRAC_1_SQRT_2, PI};

/// The most inputs that any formula has.
pub const MAX_INPUTS: usize = 3;
pub type Inputs = [f64; MAX_INPUTS];
pub type Formula = Box<dyn Fn(Inputs) -> f64 + Send + Sync>;

pub struct Functor {
    /// Of the result, and then of each input.
    pub dtypes: Vec<Dtype>,
    pub formula: Formula,
    pub is_copy: bool,
}

impl Functor {
    pub fn read(object: Object, inputs: usize) -> Option<Functor> {
        if matches!(object.of.name(), "BinaryFunctor" | "AUnaryFunctor" | "BUnaryFunctor") {
            return Functor::read_adapter(object);
        }
        let lambda = object.of.lambda();
        let name = lambda.as_ref().map_or(object.of, |lambda| lambda.function).name();
        let mut dtypes = vec![match &lambda {
            Some(lambda) => lambda.signature?.result()?,
            None if name.starts_with("Compare") => Dtype::Bool,
            None => object.of.argument(0)?.dtype()?,
        }];
        for input in 0..inputs {
            dtypes.push(object.of.parameter(input)?.dtype()?);
        }
        let formula = formula(name, lambda.map_or(0, |lambda| lambda.number), &object.numbers()?)?;
        Some(Functor { dtypes, formula, is_copy: name == "direct_copy_kernel_cuda" })
    }

    /// These wrap a function of two inputs, and may hold the first (A) or the second (B) as a constant.
    fn read_adapter(object: Object) -> Option<Functor> {
        let members = object.members()?;
        let inner = Functor::read(members[0], 2)?.formula;
        let first = object.of.argument(0)?.dtype()?;
        let second = object.of.argument(1)?.dtype()?;
        let result = object.of.argument(2)?.dtype()?;
        let Some(constant) = members.get(1) else {
            return Some(Functor { dtypes: vec![result, first, second], formula: inner, is_copy: false });
        };
        let constant = constant.numbers()?[0];
        let (input, formula): (Dtype, Formula) = match object.of.name() {
            "AUnaryFunctor" => (second, Box::new(move |[x, ..]| inner([constant, x, 0.0]))),
            _ => (first, Box::new(move |[x, ..]| inner([x, constant, 0.0]))),
        };
        Some(Functor { dtypes: vec![result, input], formula, is_copy: false })
    }
}

/// `name` is a struct's, or that of the function that holds lambda number `lambda`. `constants` are its members.
fn formula(name: &str, lambda: usize, constants: &[f64]) -> Option<Formula> {
    arithmetic(name, lambda, constants)
        .or_else(|| logic(name, constants))
        .or_else(|| activation(name, lambda, constants))
}

fn arithmetic(name: &str, lambda: usize, constants: &[f64]) -> Option<Formula> {
    Some(match (name, constants) {
        ("FillFunctor", &[value]) => Box::new(move |_| value),
        ("arange_cuda_out", &[start, step]) => Box::new(move |[index, ..]| start + step * index),
        ("direct_copy_kernel_cuda" | "bfloat16_copy_kernel_cuda" | "bfloat16tofloat32_copy_kernel_cuda", []) => {
            Box::new(|[x, ..]| x)
        }
        ("CUDAFunctor_add", &[alpha]) => Box::new(move |[x, y, _]| x + alpha * y),
        ("CUDAFunctorOnSelf_add", &[y, alpha]) => Box::new(move |[x, ..]| x + alpha * y),
        ("CUDAFunctorOnOther_add", &[x, alpha]) => Box::new(move |[y, ..]| x + alpha * y),
        ("MulFunctor", []) => Box::new(|[x, y, _]| x * y),
        ("DivFunctor", []) => Box::new(|[x, y, _]| x / y),
        ("div_floor_kernel_cuda", []) => Box::new(|[x, y, _]| (x / y).floor()),
        ("remainder_kernel_cuda", []) => Box::new(|[x, y, _]| x - y * (x / y).floor()),
        ("addcmul_cuda_kernel", &[alpha]) => Box::new(move |[x, y, z]| x + alpha * y * z),
        ("addcdiv_cuda_kernel", &[alpha]) => Box::new(move |[x, y, z]| x + alpha * y / z),
        ("lerp_scalar_kernel", &[weight]) => Box::new(move |[x, y, _]| x + weight * (y - x)),
        ("pow_tensor_scalar_kernel_impl", []) => {
            let exponent = *[2, 3, -2].get(lambda - 1)?;
            Box::new(move |[x, ..]| x.powi(exponent))
        }
        ("pow_tensor_scalar_kernel_impl", &[exponent]) => Box::new(move |[x, ..]| x.powf(exponent)),
        ("ceil_kernel_cuda", []) => Box::new(|[x, ..]| x.ceil()),
        ("floor_kernel_cuda", []) => Box::new(|[x, ..]| x.floor()),
        ("round_kernel_cuda", []) => Box::new(|[x, ..]| x.round_ties_even()),
        ("AbsFunctor", []) => Box::new(|[x, ..]| x.abs()),
        ("neg_kernel_cuda", []) => Box::new(|[x, ..]| -x),
        ("sign_kernel_cuda", []) => Box::new(|[x, ..]| f64::from(x > 0.0) - f64::from(x < 0.0)),
        ("reciprocal_kernel_cuda", []) => Box::new(|[x, ..]| x.recip()),
        ("sqrt_kernel_cuda", []) => Box::new(|[x, ..]| x.sqrt()),
        ("rsqrt_kernel_cuda", []) => Box::new(|[x, ..]| x.sqrt().recip()),
        ("exp_kernel_cuda", []) => Box::new(|[x, ..]| x.exp()),
        ("log_kernel_cuda", []) => Box::new(|[x, ..]| x.ln()),
        ("sin_kernel_cuda", []) => Box::new(|[x, ..]| x.sin()),
        ("cos_kernel_cuda", []) => Box::new(|[x, ..]| x.cos()),
        ("mse_kernel_cuda", []) => Box::new(|[x, y, _]| (x - y).powi(2)),
        ("mse_backward_cuda_kernel", &[alpha]) => Box::new(move |[x, y, gradient]| alpha * (x - y) * gradient),
        ("masked_scale_kernel", &[scale]) => Box::new(move |[x, mask, _]| x * mask * scale),
        _ => return None,
    })
}

fn logic(name: &str, constants: &[f64]) -> Option<Formula> {
    Some(match (name, constants) {
        ("CompareEqFunctor", &[unequal]) => Box::new(move |[x, y, _]| ((x != y) == (unequal != 0.0)).into()),
        ("CompareFunctor", &[relation]) => Box::new(move |[x, y, _]| compare(relation, x, y)),
        ("compare_scalar_kernel", &[relation, y]) => Box::new(move |[x, ..]| compare(relation, x, y)),
        ("logical_not_kernel_cuda", []) => Box::new(|[x, ..]| (x == 0.0).into()),
        ("BitwiseAndFunctor", []) => Box::new(|[x, y, _]| (x as i64 & y as i64) as f64),
        ("BitwiseOrFunctor", []) => Box::new(|[x, y, _]| (x as i64 | y as i64) as f64),
        ("where_kernel_impl", []) => Box::new(|[condition, x, y]| if condition != 0.0 { x } else { y }),
        ("masked_fill_kernel", &[value]) => Box::new(move |[x, mask, _]| if mask != 0.0 { value } else { x }),
        ("maximum_kernel_cuda", []) => Box::new(|[x, y, _]| maximum(x, y)),
        ("minimum_kernel_cuda", []) => Box::new(|[x, y, _]| minimum(x, y)),
        // The first constant says whether there is a lower limit, an upper limit or both.
        ("launch_clamp_scalar", &[0.0, low, _]) => Box::new(move |[x, ..]| maximum(x, low)),
        ("launch_clamp_scalar", &[1.0, high, _]) => Box::new(move |[x, ..]| minimum(x, high)),
        ("launch_clamp_scalar", &[2.0, low, high]) => Box::new(move |[x, ..]| minimum(maximum(x, low), high)),
        _ => return None,
    })
}

fn activation(name: &str, lambda: usize, constants: &[f64]) -> Option<Formula> {
    // GELU's first four lambdas, one for each type, are its approximation with tanh.
    let exact = lambda > 4;
    Some(match (name, constants) {
        ("threshold_kernel_impl", &[limit, value]) => Box::new(move |[x, y, _]| if x <= limit { value } else { y }),
        ("leaky_relu_kernel", &[slope]) => Box::new(move |[x, ..]| if x > 0.0 { x } else { slope * x }),
        ("leaky_relu_backward_kernel", &[slope]) => {
            Box::new(move |[x, gradient, _]| if x > 0.0 { gradient } else { slope * gradient })
        }
        ("tanh_kernel_cuda", []) => Box::new(|[x, ..]| x.tanh()),
        ("tanh_backward_kernel_cuda", []) => Box::new(|[gradient, y, _]| gradient * (1.0 - y * y)),
        ("sigmoid_kernel_cuda", []) => Box::new(|[x, ..]| sigmoid(x)),
        ("sigmoid_backward_kernel_cuda", []) => Box::new(|[gradient, y, _]| gradient * y * (1.0 - y)),
        ("launch_log_sigmoid_forward_kernel", []) => Box::new(|[x, ..]| x.min(0.0) - (-x.abs()).exp().ln_1p()),
        ("silu_kernel", []) => Box::new(|[x, ..]| x * sigmoid(x)),
        ("silu_backward_kernel", []) => {
            Box::new(|[gradient, x, _]| gradient * sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x))))
        }
        ("GeluCUDAKernelImpl", []) if exact => Box::new(|[x, ..]| x * normal_distribution(x)),
        ("GeluBackwardCUDAKernelImpl", []) if exact => {
            Box::new(|[gradient, x, _]| gradient * (normal_distribution(x) + x * normal_density(x)))
        }
        _ => return None,
    })
}

/// `relation` counts `>=`, `>`, `<=` and `<` from 0.
fn compare(relation: f64, x: f64, y: f64) -> f64 {
    [x >= y, x > y, x <= y, x < y][relation as usize].into()
}

/// Unlike Rust's, PyTorch's maximum passes a NaN on.
pub fn maximum(x: f64, y: f64) -> f64 {
    if x.is_nan() || x > y { x } else { y }
}

pub fn minimum(x: f64, y: f64) -> f64 {
    -maximum(-x, -y)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn normal_distribution(x: f64) -> f64 {
    unsafe extern "C" {
        safe fn erf(x: f64) -> f64;
    }
    (1.0 + erf(x * FRAC_1_SQRT_2)) / 2.0
}

fn normal_density(x: f64) -> f64 {
    (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}
