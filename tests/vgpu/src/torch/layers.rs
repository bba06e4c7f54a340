//! The kernels of softmax, the negative log-likelihood loss and layer normalization, which work on rows.

use super::reduce::{largest, mean};
use super::tensor::{Dtype, Tensor};
use super::{Call, Work};

pub fn prepare(call: &Call) -> Option<Work> {
    let dtype = call.kernel.argument(0)?.dtype()?;
    // The last flag asks for a mask or for RMS normalization, and neither is done here.
    if call.kernel.arguments().last()?.is_true() {
        return None;
    }
    match call.kernel.name() {
        "softmax_warp_forward" => softmax(call, dtype),
        "softmax_warp_backward" => softmax_backward(call, dtype),
        "nll_loss_forward_reduce_cuda_kernel_2d" => likelihood_loss(call, dtype),
        "nll_loss_backward_reduce_cuda_kernel_2d" => likelihood_loss_backward(call, dtype),
        "vectorized_layer_norm_kernel" => Some(layer_norm(call, dtype)),
        "layer_norm_grad_input_kernel" | "layer_norm_grad_input_kernel_vectorized" => {
            Some(layer_norm_input_gradient(call, dtype))
        }
        // With a second dimension, each block would only sum some of the rows.
        "GammaBetaBackwardCUDAKernelTemplate" if call.grid[1] == 1 => Some(layer_norm_weight_gradients(call, dtype)),
        _ => None,
    }
}

fn row(tensor: Tensor, start: usize, width: usize) -> Vec<f64> {
    (start..start + width).map(|index| tensor.get(index)).collect()
}

fn softmax(call: &Call, dtype: Dtype) -> Option<Work> {
    let result = call.tensor(0, call.kernel.argument(1)?.dtype()?);
    let input = call.tensor(1, dtype);
    let [rows, stride, width] = [2, 3, 4].map(|index| call.count(index));
    let logarithmic = call.kernel.argument(4)?.is_true();
    Some(Box::new(move || {
        for start in (0..rows).map(|row| row * stride) {
            let values = row(input, start, width);
            let largest = largest(&values);
            let log_sum = largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln();
            for (column, value) in values.iter().enumerate() {
                result.set(start + column, if logarithmic { value - log_sum } else { (value - log_sum).exp() });
            }
        }
    }))
}

/// For the plain softmax, PyTorch has already multiplied the gradient by the output.
fn softmax_backward(call: &Call, dtype: Dtype) -> Option<Work> {
    let result = call.tensor(0, call.kernel.argument(1)?.dtype()?);
    let [gradient, output] = [1, 2].map(|index| call.tensor(index, dtype));
    let [rows, stride, width] = [3, 4, 5].map(|index| call.count(index));
    let logarithmic = call.kernel.argument(4)?.is_true();
    Some(Box::new(move || {
        for start in (0..rows).map(|row| row * stride) {
            let sum: f64 = row(gradient, start, width).iter().sum();
            for index in start..start + width {
                let probability = if logarithmic { output.get(index).exp() } else { output.get(index) };
                result.set(index, gradient.get(index) - probability * sum);
            }
        }
    }))
}

fn likelihood_loss(call: &Call, dtype: Dtype) -> Option<Work> {
    let [loss, total_weight, input, weights] = [0, 1, 2, 4].map(|index| call.tensor(index, dtype));
    let targets = call.tensor(3, call.kernel.argument(2)?.dtype()?);
    let averages: bool = call.argument(5);
    let [rows, width] = [6, 7].map(|index| call.argument::<usize>(index));
    let ignored = call.argument::<i64>(9) as f64;
    Some(Box::new(move || {
        let mut sum = 0.0;
        let mut weight = 0.0;
        for row in (0..rows).filter(|row| targets.get(*row) != ignored) {
            let class = class_of(targets, row, width);
            sum -= input.get(row * width + class) * weights.get_or(class, 1.0);
            weight += weights.get_or(class, 1.0);
        }
        total_weight.set(0, weight);
        loss.set(0, if averages { sum / weight } else { sum });
    }))
}

fn likelihood_loss_backward(call: &Call, dtype: Dtype) -> Option<Work> {
    let [result, gradient, weights, total_weight] = [0, 1, 3, 4].map(|index| call.tensor(index, dtype));
    let targets = call.tensor(2, call.kernel.argument(1)?.dtype()?);
    let averages: bool = call.argument(5);
    let [rows, width] = [6, 7].map(|index| call.count(index));
    let ignored = call.argument::<i64>(9) as f64;
    Some(Box::new(move || {
        let scale = if averages { gradient.get(0) / total_weight.get(0) } else { gradient.get(0) };
        for row in (0..rows).filter(|row| targets.get(*row) != ignored) {
            let class = class_of(targets, row, width);
            result.set(row * width + class, -scale * weights.get_or(class, 1.0));
        }
    }))
}

/// On a GPU, a target that is out of range fails an assertion in the kernel.
fn class_of(targets: Tensor, row: usize, classes: usize) -> usize {
    let class = targets.get(row);
    if !(0.0..classes as f64).contains(&class) {
        lacks!("the target {class} of a loss is not one of its {classes} classes");
    }
    class as usize
}

/// Each block has one row. `scales` are the reciprocals of the rows' standard deviations.
fn layer_norm(call: &Call, dtype: Dtype) -> Work {
    let rows = call.grid[0];
    let width = call.count(0);
    let epsilon = dtype.for_arithmetic().load(call.address(1));
    let [input, weights, biases, result] = [2, 3, 4, 7].map(|index| call.tensor(index, dtype));
    let [means, scales] = [5, 6].map(|index| call.tensor(index, dtype.for_arithmetic()));
    Box::new(move || {
        for at in 0..rows {
            let values = row(input, at * width, width);
            let center = mean(&values);
            let squares: Vec<f64> = values.iter().map(|value| (value - center).powi(2)).collect();
            let scale = (mean(&squares) + epsilon).sqrt().recip();
            means.set(at, center);
            scales.set(at, scale);
            for (column, value) in values.iter().enumerate() {
                let normalized = (value - center) * scale;
                result.set(at * width + column, normalized * weights.get_or(column, 1.0) + biases.get_or(column, 0.0));
            }
        }
    })
}

fn layer_norm_input_gradient(call: &Call, dtype: Dtype) -> Work {
    let rows = call.grid[0];
    let [gradient, input, weights, result] = [0, 1, 4, 5].map(|index| call.tensor(index, dtype));
    let [means, scales] = [2, 3].map(|index| call.tensor(index, dtype.for_arithmetic()));
    let width = call.count(6);
    Box::new(move || {
        for at in 0..rows {
            let normalized = |column| (input.get(at * width + column) - means.get(at)) * scales.get(at);
            let weighted: Vec<f64> =
                (0..width).map(|column| gradient.get(at * width + column) * weights.get_or(column, 1.0)).collect();
            let products: Vec<f64> = (0..width).map(|column| weighted[column] * normalized(column)).collect();
            let mean_weighted = mean(&weighted);
            let mean_product = mean(&products);
            for (column, own) in weighted.iter().enumerate() {
                result.set(
                    at * width + column,
                    scales.get(at) * (own - mean_weighted - normalized(column) * mean_product),
                );
            }
        }
    })
}

fn layer_norm_weight_gradients(call: &Call, dtype: Dtype) -> Work {
    let [rows, width] = [0, 1].map(|index| call.argument::<usize>(index));
    let [gradient, input, for_weights, for_biases] = [2, 3, 6, 7].map(|index| call.tensor(index, dtype));
    let [means, scales] = [4, 5].map(|index| call.tensor(index, dtype.for_arithmetic()));
    Box::new(move || {
        for column in 0..width {
            let mut weight = 0.0;
            let mut bias = 0.0;
            for at in 0..rows {
                let index = at * width + column;
                weight += gradient.get(index) * (input.get(index) - means.get(at)) * scales.get(at);
                bias += gradient.get(index);
            }
            for_weights.set_if_wanted(column, weight);
            for_biases.set_if_wanted(column, bias);
        }
    })
}
