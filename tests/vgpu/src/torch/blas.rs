//! cuBLAS's matrix products. A handle holds its stream, and matrices are stored by columns.

use super::tensor::{Address, Dtype, Tensor};
use crate::stream::Stream;

/// The values of `cudaDataType` that a product can have.
const DATA_TYPES: [(i32, Dtype); 2] = [(0, Dtype::Float), (14, Dtype::BFloat16)];

#[derive(Clone, Copy)]
struct Matrix {
    elements: Tensor,
    row_stride: usize,
    column_stride: usize,
    batch_stride: usize,
}

/// `c = alpha * a * b + beta * c`, where `a` has `depth` columns.
struct Product {
    rows: usize,
    columns: usize,
    depth: usize,
    batches: usize,
    alpha: f64,
    beta: f64,
    a: Matrix,
    b: Matrix,
    c: Matrix,
}

impl Matrix {
    fn new(address: Address, leading_dimension: u32, transposed: u32) -> Matrix {
        let elements = Tensor { address, dtype: Dtype::Float };
        let leading = leading_dimension as usize;
        let (row_stride, column_stride) = if transposed == 0 { (1, leading) } else { (leading, 1) };
        Matrix { elements, row_stride, column_stride, batch_stride: 0 }
    }

    fn of_type(mut self, data_type: i32) -> Matrix {
        let found = DATA_TYPES.iter().find(|(code, _)| *code == data_type);
        self.elements.dtype = found.unwrap_or_else(|| lacks!("a matrix product of cudaDataType {data_type}")).1;
        self
    }

    fn every(self, batch_stride: usize) -> Matrix {
        Matrix { batch_stride, ..self }
    }

    fn index(self, batch: usize, row: usize, column: usize) -> usize {
        batch * self.batch_stride + row * self.row_stride + column * self.column_stride
    }

    fn column(self, batch: usize, column: usize, rows: usize) -> Vec<f64> {
        (0..rows).map(|row| self.elements.get(self.index(batch, row, column))).collect()
    }
}

impl Product {
    fn new([rows, columns, depth]: [u32; 3], alpha: f32, beta: f32, [a, b, c]: [Matrix; 3]) -> Product {
        let [rows, columns, depth] = [rows, columns, depth].map(|size| size as usize);
        Product { rows, columns, depth, batches: 1, alpha: alpha.into(), beta: beta.into(), a, b, c }
    }

    fn launch(self, stream: usize) {
        let work = move || {
            for batch in 0..self.batches {
                self.run(batch);
            }
        };
        super::run(&Stream::get(stream), "gemm", Box::new(work));
    }

    fn run(&self, batch: usize) {
        let columns_of_a: Vec<Vec<f64>> =
            (0..self.depth).map(|column| self.a.column(batch, column, self.rows)).collect();
        for column in 0..self.columns {
            let mut sums = vec![0.0; self.rows];
            for (column_of_a, factor) in columns_of_a.iter().zip(self.b.column(batch, column, self.depth)) {
                for (sum, element) in sums.iter_mut().zip(column_of_a) {
                    *sum += element * factor;
                }
            }
            for (row, sum) in sums.iter().enumerate() {
                let index = self.c.index(batch, row, column);
                // With a beta of 0, `c` may hold anything, even NaNs.
                let kept = if self.beta == 0.0 { 0.0 } else { self.beta * self.c.elements.get(index) };
                self.c.elements.set(index, self.alpha * sum + kept);
            }
        }
    }
}

export! {
    fn cublasCreate_v2(handle: *mut *mut usize) { *handle = Box::into_raw(Box::new(0)) }
    fn cublasDestroy_v2(handle: *mut usize) { drop(Box::from_raw(handle)) }
    fn cublasSetStream_v2(handle: *mut usize, stream: usize) { *handle = stream }
    fn cublasSetWorkspace_v2() {}
    fn cublasSetMathMode() {}
    // Only a dot product's result is ever on the device, and PyTorch's always is.
    fn cublasSetPointerMode_v2() {}
    fn cublasGetPointerMode_v2(_: usize, mode: *mut i32) { *mode = 0 }
    fn cublasGetMathMode(_: usize, mode: *mut i32) { *mode = 0 }

    fn cublasSgemm_v2(
        stream: &usize, transpose_a: u32, transpose_b: u32, m: u32, n: u32, k: u32, alpha: &f32,
        a: Address, lda: u32, b: Address, ldb: u32, beta: &f32, c: Address, ldc: u32,
    ) {
        let matrices = [Matrix::new(a, lda, transpose_a), Matrix::new(b, ldb, transpose_b), Matrix::new(c, ldc, 0)];
        Product::new([m, n, k], *alpha, *beta, matrices).launch(*stream);
    }
    fn cublasGemmEx(
        stream: &usize, transpose_a: u32, transpose_b: u32, m: u32, n: u32, k: u32, alpha: &f32,
        a: Address, type_a: i32, lda: u32, b: Address, type_b: i32, ldb: u32, beta: &f32, c: Address, type_c: i32, ldc: u32,
    ) {
        let a = Matrix::new(a, lda, transpose_a).of_type(type_a);
        let b = Matrix::new(b, ldb, transpose_b).of_type(type_b);
        let c = Matrix::new(c, ldc, 0).of_type(type_c);
        Product::new([m, n, k], *alpha, *beta, [a, b, c]).launch(*stream);
    }
    fn cublasSgemmStridedBatched(
        stream: &usize, transpose_a: u32, transpose_b: u32, m: u32, n: u32, k: u32, alpha: &f32,
        a: Address, lda: u32, stride_a: usize, b: Address, ldb: u32, stride_b: usize,
        beta: &f32, c: Address, ldc: u32, stride_c: usize, batches: u32,
    ) {
        let a = Matrix::new(a, lda, transpose_a).every(stride_a);
        let b = Matrix::new(b, ldb, transpose_b).every(stride_b);
        let c = Matrix::new(c, ldc, 0).every(stride_c);
        Product { batches: batches as usize, ..Product::new([m, n, k], *alpha, *beta, [a, b, c]) }.launch(*stream);
    }
    fn cublasSdot_v2(stream: &usize, count: u32, x: Address, x_stride: u32, y: Address, y_stride: u32, result: Address) {
        let matrices = [Matrix::new(x, x_stride, 0), Matrix::new(y, y_stride, 1), Matrix::new(result, 1, 0)];
        Product::new([1, 1, count], 1.0, 0.0, matrices).launch(*stream);
    }
    // A vector is a matrix of one row, transposed.
    fn cublasSgemv_v2(
        stream: &usize, transpose: u32, m: u32, n: u32, alpha: &f32,
        a: Address, lda: u32, x: Address, x_stride: u32, beta: &f32, y: Address, y_stride: u32,
    ) {
        let sizes = if transpose == 0 { [m, 1, n] } else { [n, 1, m] };
        let matrices = [Matrix::new(a, lda, transpose), Matrix::new(x, x_stride, 1), Matrix::new(y, y_stride, 1)];
        Product::new(sizes, *alpha, *beta, matrices).launch(*stream);
    }
}
