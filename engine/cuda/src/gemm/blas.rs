//! GEMMs by cuBLASLt, in the planned workspace, with algorithms that are found at start-up.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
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

use super::{Epilogue, Gemm, Operands};
use crate::driver::library::{Library, Owned, Version, call, output};
use crate::driver::{Address, Gpu, Stream};
use crate::error::{Error, Result, unavailable};

/// `CUBLAS_OP_T`, which cudarc has only with the whole of cuBLAS.
const TRANSPOSE: i32 = 1;

/// How many of the algorithms that its heuristic offers are kept, to be timed.
const MOST_ALGORITHMS: usize = 8;

struct Prepared {
    weights: Owned<cublasLtMatrixLayout_t>,
    input: Owned<cublasLtMatrixLayout_t>,
    output: Owned<cublasLtMatrixLayout_t>,
    /// The best by the heuristic first.
    algorithms: Vec<cublasLtMatmulAlgo_t>,
}

impl Prepared {
    /// The one at `index`, or else the last.
    fn algorithm(&self, index: usize) -> &cublasLtMatmulAlgo_t {
        &self.algorithms[index.min(self.algorithms.len() - 1)]
    }
}

pub(crate) struct Blas {
    prepared: HashMap<Gemm, Prepared>,
    operation: Owned<cublasLtMatmulDesc_t>,
    preference: Owned<cublasLtMatmulPreference_t>,
    library: Owned<cublasLtHandle_t>,
    format: cudaDataType_t,
    stream: Stream,
    workspace: (Address, Bytes),
}

impl Blas {
    /// As in 120901.
    pub(crate) fn version() -> Result<i32> {
        let (library, function) = (Library::cublaslt(), "cublasLtGetVersion");
        library.find(function).ok_or_else(|| library.lacks(function))?;
        // SAFETY: the function is there, and takes nothing.
        Ok(unsafe { sys::cublasLtGetVersion() } as i32)
    }

    /// Refuses a library that is missing, or that the driver cannot run.
    pub(crate) fn check(gpu: &Gpu) -> Result {
        let version = Self::version()?;
        let version = Version { major: version / 10_000, minor: version / 100 % 100 };
        Library::cublaslt().check_version(version, Some(gpu.driver()))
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

    /// Finds the algorithms for `gemm`, unless it has them: most parts of an unpacked matrix have one shape.
    pub(crate) fn prepare(&mut self, gemm: Gemm) -> Result {
        if self.prepared.contains_key(&gemm) {
            return Ok(());
        }
        // cuBLASLt stores by columns, so to it this is `output = transposed(weights) x input`.
        let Gemm { rows, inputs, outputs, input_pitch, output_pitch, epilogue } = gemm;
        let weights = layout(self.format, inputs, outputs, inputs)?;
        let input = layout(self.format, inputs, rows, input_pitch)?;
        let output = layout(if epilogue.is_f32() { CUDA_R_32F } else { self.format }, outputs, rows, output_pitch)?;
        // A result holds a status too, so only its algorithm is read.
        let (mut results, mut found) = ([MaybeUninit::<cublasLtMatmulHeuristicResult_t>::zeroed(); MOST_ALGORITHMS], 0);
        // SAFETY: the handles are alive, and there is room for as many results as are asked for.
        let outcome = unsafe {
            call!(cublaslt::cublasLtMatmulAlgoGetHeuristic(
                self.library.handle,
                self.operation.handle,
                weights.handle,
                input.handle,
                output.handle,
                output.handle,
                self.preference.handle,
                MOST_ALGORITHMS as i32,
                results.as_mut_ptr().cast(),
                &raw mut found,
            ))
        };
        // That there is none may come as an error too.
        let has_none = matches!(&outcome, Err(Error::Call { status, .. }) if status == "CUBLAS_STATUS_NOT_SUPPORTED");
        if has_none || outcome.map(|()| found == 0)? {
            return Err(unavailable(format!("cuBLASLt has no algorithm on this card for {gemm:?}")).into());
        }
        // SAFETY: an algorithm is plain integers, which are zeros if they were not written.
        let algorithm = |result: &MaybeUninit<cublasLtMatmulHeuristicResult_t>| unsafe { (*result.as_ptr()).algo };
        let algorithms = results.iter().take(found as usize).map(algorithm).collect();
        self.prepared.insert(gemm, Prepared { weights, input, output, algorithms });
        Ok(())
    }

    /// How many algorithms there are for a GEMM that has been prepared.
    pub(crate) fn algorithms(&self, gemm: Gemm) -> usize {
        self.prepared[&gemm].algorithms.len()
    }

    pub(crate) fn algorithm(&self, gemm: Gemm, index: usize) -> &cublasLtMatmulAlgo_t {
        self.prepared[&gemm].algorithm(index)
    }

    /// Queues a GEMM that has been prepared. It cannot do SwiGLU, and stores both halves instead.
    pub(crate) fn multiply(
        &self,
        gemm: Gemm,
        algorithm: usize,
        Operands { weights, input, output }: Operands,
    ) -> Result {
        let (prepared, alpha, beta) = (&self.prepared[&gemm], 1f32, f32::from(gemm.epilogue == Epilogue::Accumulate));
        let pointer = |address: Address| std::ptr::without_provenance_mut::<c_void>(address.0 as usize);
        // SAFETY: the handles are alive, the two factors are read before it returns, and the rest is device memory.
        unsafe {
            call!(cublaslt::cublasLtMatmul(
                self.library.handle,
                self.operation.handle,
                (&raw const alpha).cast(),
                pointer(weights),
                prepared.weights.handle,
                pointer(input),
                prepared.input.handle,
                (&raw const beta).cast(),
                pointer(output),
                prepared.output.handle,
                pointer(output),
                prepared.output.handle,
                prepared.algorithm(algorithm),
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
