//! Matrix products by cuBLASLt, in the planned workspace, with algorithms that are chosen at start-up.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cublaslt::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
use cudarc::cublaslt::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t, cublasLtMatmulAlgo_t, cublasLtMatmulDesc_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t, cublasLtMatrixLayout_t, cudaDataType_t,
};
use plimsoll_plan::{Bytes, Dtype};

use crate::driver::{Address, Gpu, Stream};
use crate::error::{Result, unavailable};
use crate::library::{Library, Owned, Version, call, output};

/// `CUBLAS_OP_T`, which cudarc has only with the whole of cuBLAS.
const TRANSPOSE: i32 = 1;

/// The shape of `output = input x transposed(weights)`, with each matrix stored a row after a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// From one row of the input to the next, in values.
    pub input_pitch: usize,
    /// The same for the output.
    pub output_pitch: usize,
    /// Whether the output is in `f32`, and not in the format of the other two.
    pub is_wide: bool,
}

struct Prepared {
    weights: Owned<cublasLtMatrixLayout_t>,
    input: Owned<cublasLtMatrixLayout_t>,
    output: Owned<cublasLtMatrixLayout_t>,
    algorithm: cublasLtMatmulAlgo_t,
}

pub(crate) struct Blas {
    prepared: HashMap<Product, Prepared>,
    operation: Owned<cublasLtMatmulDesc_t>,
    preference: Owned<cublasLtMatmulPreference_t>,
    library: Owned<cublasLtHandle_t>,
    format: cudaDataType_t,
    stream: Stream,
    workspace: (Address, Bytes),
}

impl Blas {
    /// Refuses a library that is missing, or that the driver cannot run.
    pub(crate) fn check(gpu: &Gpu) -> Result {
        let (library, function) = (Library::cublaslt(), "cublasLtGetVersion");
        if !library.has(function) {
            return Err(library.lacks(function));
        }
        // SAFETY: the function is there, and takes nothing.
        let version = unsafe { sys::cublasLtGetVersion() } as i32;
        library.check_version(Version { major: version / 10_000, minor: version / 100 % 100 }, Some(gpu.driver()))
    }

    /// For weights in `format`. Every sum is taken in `f32`, even where the algorithm splits it.
    pub(crate) fn new(stream: Stream, format: Dtype, workspace: (Address, Bytes)) -> Result<Self> {
        let reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: each handle is written by the call that makes it, and released once. Attributes come with their size.
        unsafe {
            let library = output(null_mut(), |made| call!(cublaslt::cublasLtCreate(made)))?;
            let library = Owned::new(library, |library| call!(cublaslt::cublasLtDestroy(library)));

            let create = |made| call!(cublaslt::cublasLtMatmulDescCreate(made, CUBLAS_COMPUTE_32F, CUDA_R_32F));
            let operation =
                Owned::new(output(null_mut(), create)?, |made| call!(cublaslt::cublasLtMatmulDescDestroy(made)));
            let (value, size) = attribute(&TRANSPOSE);
            call!(cublaslt::cublasLtMatmulDescSetAttribute(
                operation.handle,
                CUBLASLT_MATMUL_DESC_TRANSA,
                value,
                size
            ))?;

            let preference = output(null_mut(), |made| call!(cublaslt::cublasLtMatmulPreferenceCreate(made)))?;
            let preference = Owned::new(preference, |made| call!(cublaslt::cublasLtMatmulPreferenceDestroy(made)));
            for (name, (value, size)) in [
                (CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, attribute(&workspace.1.0)),
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, attribute(&reduction)),
            ] {
                call!(cublaslt::cublasLtMatmulPreferenceSetAttribute(preference.handle, name, value, size))?;
            }
            let format = if format == Dtype::Bf16 { CUDA_R_16BF } else { CUDA_R_16F };
            Ok(Self { prepared: HashMap::new(), operation, preference, library, format, stream, workspace })
        }
    }

    /// Chooses the algorithm for `product`, and returns it.
    pub(crate) fn prepare(&mut self, product: Product) -> Result<cublasLtMatmulAlgo_t> {
        // cuBLASLt stores by columns, so to it this is `output = transposed(weights) x input`.
        let Product { rows, inputs, outputs, input_pitch, output_pitch, is_wide } = product;
        let weights = layout(self.format, inputs, outputs, inputs)?;
        let input = layout(self.format, inputs, rows, input_pitch)?;
        let output = layout(if is_wide { CUDA_R_32F } else { self.format }, outputs, rows, output_pitch)?;
        let mut found = 0;
        // SAFETY: the handles are alive, there is room for the one result that is asked for, and zeros are a valid one.
        let algorithm = unsafe {
            let mut best: cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
            call!(cublaslt::cublasLtMatmulAlgoGetHeuristic(
                self.library.handle,
                self.operation.handle,
                weights.handle,
                input.handle,
                output.handle,
                output.handle,
                self.preference.handle,
                1,
                &raw mut best,
                &raw mut found,
            ))?;
            best.algo
        };
        if found == 0 {
            return Err(unavailable(format!("cuBLASLt has no algorithm on this card for {product:?}")).into());
        }
        self.prepared.insert(product, Prepared { weights, input, output, algorithm });
        Ok(algorithm)
    }

    /// Queues a product that has been prepared.
    pub(crate) fn multiply(&self, product: Product, weights: Address, input: Address, output: Address) -> Result {
        let (prepared, one, zero) = (&self.prepared[&product], 1f32, 0f32);
        let pointer = |address: Address| std::ptr::without_provenance_mut::<c_void>(address.0 as usize);
        // SAFETY: the handles are alive, the two factors are read before it returns, and the rest is device memory.
        unsafe {
            call!(cublaslt::cublasLtMatmul(
                self.library.handle,
                self.operation.handle,
                (&raw const one).cast(),
                pointer(weights),
                prepared.weights.handle,
                pointer(input),
                prepared.input.handle,
                (&raw const zero).cast(),
                pointer(output),
                prepared.output.handle,
                pointer(output),
                prepared.output.handle,
                &raw const prepared.algorithm,
                pointer(self.workspace.0),
                self.workspace.1.as_usize(),
                self.stream.0.cast(),
            ))
        }
    }
}

fn attribute<T>(value: &T) -> (*const c_void, usize) {
    (std::ptr::from_ref(value).cast(), size_of::<T>())
}

fn layout(format: cudaDataType_t, rows: usize, columns: usize, pitch: usize) -> Result<Owned<cublasLtMatrixLayout_t>> {
    let (rows, columns, pitch) = (rows as u64, columns as u64, pitch as i64);
    // SAFETY: the handle is written by the call that makes it, and released once.
    unsafe {
        let create = |made| call!(cublaslt::cublasLtMatrixLayoutCreate(made, format, rows, columns, pitch));
        Ok(Owned::new(output(null_mut(), create)?, |made| call!(cublaslt::cublasLtMatrixLayoutDestroy(made))))
    }
}
