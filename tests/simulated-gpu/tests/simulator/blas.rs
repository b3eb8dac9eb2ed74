//! The stand-in for cuBLASLt.

use std::{
    collections::BTreeSet,
    fs,
    ptr::{null, null_mut},
};

use cudarc::cublaslt::{
    result,
    sys::{self as lt, cublasStatus_t, cublasStatus_t::*, cudaDataType_t, cudaDataType_t::*},
};
use half::{bf16, f16};

use crate::harness::*;

/// Column-major, of small whole numbers, with padding after each column.
struct Matrix {
    kind: cudaDataType_t,
    stride: usize,
    values: Vec<f32>,
    address: u64,
    layout: lt::cublasLtMatrixLayout_t,
}

impl Matrix {
    fn new(gpu: &Gpu, kind: cudaDataType_t, rows: usize, columns: usize) -> Self {
        let stride = (rows + 1).next_multiple_of(8);
        let values: Vec<_> = (0..stride * columns).map(|n| ((n * n + rows) % 251 % 3) as f32 - 1.0).collect();
        let address = match kind {
            CUDA_R_16F => gpu.upload(&values.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>()),
            CUDA_R_16BF => gpu.upload(&values.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>()),
            _ => gpu.upload(&values),
        };
        let layout = result::create_matrix_layout(kind, rows as u64, columns as u64, stride as i64).unwrap();
        Self { kind, stride, values, address, layout }
    }

    fn at(&self, row: usize, column: usize, transposed: bool) -> f32 {
        self.values[if transposed { row * self.stride + column } else { column * self.stride + row }]
    }

    fn download(&self, gpu: &Gpu) -> Vec<f32> {
        match self.kind {
            CUDA_R_16F => gpu.download(self.address, self.values.len()).into_iter().map(f16::to_f32).collect(),
            CUDA_R_16BF => gpu.download(self.address, self.values.len()).into_iter().map(bf16::to_f32).collect(),
            _ => gpu.download(self.address, self.values.len()),
        }
    }
}

/// C = 2 op(A) op(B) - C, in sizes that fill no tile.
struct Case {
    library: lt::cublasLtHandle_t,
    description: lt::cublasLtMatmulDesc_t,
    transposes: [bool; 2],
    a: Matrix,
    b: Matrix,
    c: Matrix,
}

const ROWS: usize = 13;
const COLUMNS: usize = 101;
const DEPTH: usize = 37;

impl Case {
    fn new(gpu: &Gpu, input: cudaDataType_t, output: cudaDataType_t, transposes: [bool; 2]) -> Self {
        use lt::cublasLtMatmulDescAttributes_t::*;
        let description = result::create_matmul_desc(lt::cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F).unwrap();
        for (attribute, value) in [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB].into_iter().zip(transposes)
        {
            let value = i32::from(value);
            unsafe { result::set_matmul_desc_attribute(description, attribute, (&raw const value).cast(), 4) }.unwrap();
        }
        let operand = |rows, columns, transposed| match transposed {
            true => Matrix::new(gpu, input, columns, rows),
            false => Matrix::new(gpu, input, rows, columns),
        };
        let (a, b) = (operand(ROWS, DEPTH, transposes[0]), operand(DEPTH, COLUMNS, transposes[1]));
        let (library, c) = (result::create_handle().unwrap(), Matrix::new(gpu, output, ROWS, COLUMNS));
        Self { library, description, transposes, a, b, c }
    }

    fn expected(&self) -> Vec<f32> {
        let ([a, b], mut values) = (self.transposes, self.c.values.clone());
        for (row, column) in (0..ROWS).flat_map(|row| (0..COLUMNS).map(move |column| (row, column))) {
            let sum: f32 = (0..DEPTH).map(|k| self.a.at(row, k, a) * self.b.at(k, column, b)).sum();
            values[column * self.c.stride + row] = 2.0 * sum - self.c.at(row, column, false);
        }
        values
    }

    fn run(&self, gpu: &Gpu, algorithm: *const lt::cublasLtMatmulAlgo_t, workspace: (u64, usize)) -> cublasStatus_t {
        let (Self { a, b, c, .. }, alpha, beta) = (self, 2f32, -1f32);
        unsafe {
            lt::cublasLtMatmul(
                self.library,
                self.description,
                (&raw const alpha).cast(),
                a.address as _,
                a.layout,
                b.address as _,
                b.layout,
                (&raw const beta).cast(),
                c.address as _,
                c.layout,
                c.address as _,
                c.layout,
                algorithm,
                workspace.0 as _,
                workspace.1,
                gpu.stream.cast(),
            )
        }
    }

    fn suggestions(&self, workspace: usize) -> Result<Vec<lt::cublasLtMatmulHeuristicResult_t>, cublasStatus_t> {
        let (preference, mut all, mut found) = (result::create_matmul_pref().unwrap(), Vec::with_capacity(20), 0);
        let attribute = lt::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        let ([a, b, c], out) = ([&self.a, &self.b, &self.c].map(|matrix| matrix.layout), all.as_mut_ptr());
        unsafe {
            result::set_matmul_pref_attribute(preference, attribute, (&raw const workspace).cast(), 8).unwrap();
            lt::cublasLtMatmulAlgoGetHeuristic(
                self.library,
                self.description,
                a,
                b,
                c,
                c,
                preference,
                20,
                out,
                &mut found,
            )
            .result()
            .map_err(|error| error.0)?;
            all.set_len(found as usize);
        }
        Ok(all)
    }

    /// Puts C back as it was, runs one of the heuristic's algorithms, and says whether the answer is right.
    fn is_right(&mut self, gpu: &Gpu, suggestion: &lt::cublasLtMatmulHeuristicResult_t) -> bool {
        self.c = Matrix::new(gpu, self.c.kind, ROWS, COLUMNS);
        assert_eq!(self.run(gpu, &suggestion.algo, (gpu.allocate(MIB), MIB)), CUBLAS_STATUS_SUCCESS);
        self.c.download(gpu) == self.expected()
    }
}

#[test]
fn every_type_and_transpose_agrees_with_a_plain_product() {
    simulated("", |gpu| {
        for (input, output) in [CUDA_R_16F, CUDA_R_16BF].into_iter().flat_map(|kind| [(kind, kind), (kind, CUDA_R_32F)])
        {
            for transposes in [[true, false], [false, false], [false, true], [true, true]] {
                let case = Case::new(gpu, input, output, transposes);
                assert_eq!(case.run(gpu, null(), (0, 0)), CUBLAS_STATUS_SUCCESS);
                assert_eq!(case.c.download(gpu), case.expected(), "{input:?} to {output:?}, {transposes:?}");
            }
        }
    });
}

#[test]
fn a_product_is_captured_and_the_library_is_charged_for() {
    simulated("", |gpu| {
        let before = gpu.free_bytes();
        let case = Case::new(gpu, CUDA_R_16BF, CUDA_R_32F, [true, false]);
        let graph = gpu.capture(|| assert_eq!(case.run(gpu, null(), (0, 0)), CUBLAS_STATUS_SUCCESS)).unwrap();
        assert_eq!((before - gpu.free_bytes()) / MIB, 64);
        assert_eq!(case.c.download(gpu), case.c.values);
        ok(gpu.replay(graph));
        assert_eq!(case.c.download(gpu), case.expected());
    });
}

#[test]
fn an_algorithm_needs_its_workspace_its_alignment_and_sound_layouts() {
    simulated("", |gpu| {
        let (mut case, workspace) = (Case::new(gpu, CUDA_R_16F, CUDA_R_16F, [true, false]), gpu.allocate(MIB));
        let suggestions = case.suggestions(MIB).unwrap();
        assert!(case.suggestions(0).unwrap().iter().all(|suggestion| suggestion.workspaceSize == 0));
        let (best, needed) = (&raw const suggestions[0].algo, suggestions[0].workspaceSize);
        assert_eq!(case.run(gpu, best, (workspace, needed)), CUBLAS_STATUS_SUCCESS);
        assert_eq!(case.run(gpu, best, (workspace, needed - 1)), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(case.run(gpu, best, (workspace + 16, needed)), CUBLAS_STATUS_INVALID_VALUE);

        let b = std::mem::replace(&mut case.b.address, workspace);
        let c = std::mem::replace(&mut case.c.address, workspace + 256);
        assert_eq!(case.run(gpu, null(), (0, 0)), CUBLAS_STATUS_INVALID_VALUE);
        (case.b.address, case.c.address) = (b, c);

        case.a.address += 2;
        assert_eq!(case.run(gpu, best, (workspace, needed)), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(case.run(gpu, null(), (0, 0)), CUBLAS_STATUS_SUCCESS);
        for stride in [DEPTH - 1, 2 * DEPTH] {
            case.a.layout = result::create_matrix_layout(CUDA_R_16F, DEPTH as _, ROWS as _, stride as _).unwrap();
            assert_eq!(case.run(gpu, null(), (0, 0)), CUBLAS_STATUS_INVALID_VALUE);
        }
    });
}

#[test]
fn turing_has_no_bf16() {
    simulated("--arch sm_75", |gpu| {
        let run = |kind| Case::new(gpu, kind, kind, [true, false]).run(gpu, null(), (0, 0));
        assert_eq!([CUDA_R_16F, CUDA_R_16BF].map(run), [CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_NOT_SUPPORTED]);
    });
}

#[test]
fn an_old_driver_cannot_start_a_newer_library() {
    simulated("--cuda 13 --driver-version 12080", |_| {
        assert_eq!(unsafe { lt::cublasLtCreate(&mut null_mut()) }, CUBLAS_STATUS_NOT_INITIALIZED);
    });
}

#[test]
fn sixteen_algorithms_work_and_the_second_is_the_fastest() {
    simulated("", |gpu| {
        let (mut case, workspace) = (Case::new(gpu, CUDA_R_16BF, CUDA_R_32F, [true, false]), gpu.allocate(MIB));
        for bytes in [0, MIB] {
            let suggestions = case.suggestions(bytes).unwrap();
            assert_eq!(suggestions.iter().map(|it| it.algo.data).collect::<BTreeSet<_>>().len(), 16);
            for (index, suggestion) in suggestions.iter().enumerate() {
                assert!(case.is_right(gpu, suggestion));
                let run = || assert_eq!(case.run(gpu, &suggestion.algo, (workspace, bytes)), CUBLAS_STATUS_SUCCESS);
                assert_eq!(gpu.nanoseconds(run), if index == 1 { 3600 } else { 4400 });
            }
        }
    });
}

#[test]
fn the_heuristic_may_have_few_algorithms_or_none() {
    for (count, expected) in [(1, Ok(1)), (0, Err(CUBLAS_STATUS_NOT_SUPPORTED))] {
        simulated(&format!("SIMULATED_GPU_BLAS_ALGORITHMS={count}"), |gpu| {
            let suggestions = Case::new(gpu, CUDA_R_16F, CUDA_R_16F, [true, false]).suggestions(MIB);
            assert_eq!(suggestions.map(|all| all.len()), expected);
        });
    }
}

#[test]
fn wrong_results_strike_every_algorithm_or_one() {
    simulated("", |gpu| {
        let mut case = Case::new(gpu, CUDA_R_16F, CUDA_R_16F, [true, false]);
        let suggestions = case.suggestions(MIB).unwrap();
        for (name, expected) in
            [("", [false; 3]), ("=matmul", [false; 3]), ("=matmul-2", [true, false, true]), ("=gemm_", [true; 3])]
        {
            fs::write(state_file("fault"), format!("wrong-result{name}")).unwrap();
            assert_eq!([0, 1, 2].map(|index| case.is_right(gpu, &suggestions[index])), expected, "{name}");
        }
    });
}

#[test]
fn a_matmul_is_counted() {
    simulated("--count", |gpu| {
        let case = Case::new(gpu, CUDA_R_16F, CUDA_R_32F, [true, false]);
        assert_eq!(case.run(gpu, null(), (0, 0)), CUBLAS_STATUS_SUCCESS);
        let (line, output) = (gpu.take_counts().remove(0), 4 * ROWS * COLUMNS);
        assert_eq!(line["kernel"], "matmul");
        assert_eq!([&line["bytesRead"], &line["bytesWritten"]], [2 * DEPTH * (ROWS + COLUMNS) + output, output]);
    });
}

#[test]
fn a_programmatic_launch_may_not_read_a_matmuls_output_early() {
    explained("--arch sm_90", &["kernel early_load", "before griddepcontrol.wait"], || {
        let gpu = Gpu::open();
        let case = Case::new(&gpu, CUDA_R_16F, CUDA_R_32F, [true, false]);
        let (early, out) = (kernel(include_str!("kernels/programmatic.cu"), "early_load"), gpu.allocate(128));
        for (input, expected) in [(case.a.address, CUDA_SUCCESS), (case.c.address, CUDA_ERROR_LAUNCH_FAILED)] {
            assert_eq!(case.run(&gpu, null(), (0, 0)), CUBLAS_STATUS_SUCCESS);
            ok(gpu.launch_programmatic(early, [1, 32, 0], &[input, out]));
            assert_eq!(gpu.synchronise(), expected);
        }
    });
}
