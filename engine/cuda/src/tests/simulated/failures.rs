use std::fs;

use plimsoll_plan::{Bytes, HostLimit, Planned, Sizing, plan_on};
use plimsoll_protocol::DevicePhase::*;
use plimsoll_protocol::{Failure, Reason, RequestId, Sampling};
use plimsoll_scheduler::Scheduler;

use super::state;
use crate::tests::checkpoint::Checkpoint;
use crate::tests::model::generation;
use crate::tests::{RAGGED, settings, simulate};
use crate::{Gpu, Loader};

fn start(model: &Checkpoint) -> Result<(), Failure> {
    model.load(&Gpu::open()?, &crate::Settings { guard_buffers: false, ..settings() }).map(drop)
}

#[test]
fn what_is_missing_or_too_old_is_named() {
    for (flags, words) in [
        ("--gpus 0", "the NVIDIA driver finds no device"),
        ("--arch sm_70", "is sm_70, but the kernels need sm_75 or later"),
        ("--driver-version 11080", "the NVIDIA driver is too old: it is for CUDA 11.8, and 12.0 is needed"),
        ("--cuda 13 --driver-version 12040", "it is for CUDA 12.4, and cuBLASLt is for CUDA 13."),
    ] {
        simulate(flags, || {
            let failure = start(&Checkpoint::new()).unwrap_err();
            assert!(failure.reason == Reason::DeviceUnavailable && failure.message.contains(words), "{failure:?}");
        });
    }
}

#[test]
fn a_gemm_that_cublaslt_has_no_algorithm_for_is_no_fault_of_the_device() {
    simulate("-- env SIMULATED_GPU_BLAS_ALGORITHMS=0", || {
        let failure = start(&Checkpoint::new()).unwrap_err();
        assert!(failure.reason == Reason::DeviceUnavailable && failure.message.contains("no algorithm"), "{failure:?}");
    });
}

#[test]
fn a_weight_that_f16_cannot_hold_is_refused_where_there_is_no_bf16() {
    simulate("--arch sm_75", || {
        let failure = start(&Checkpoint::edited(|table| table[99] = -131_072.0)).unwrap_err();
        assert!(failure.reason == Reason::UnsupportedModel && failure.message.contains("embed_tokens"), "{failure:?}");
    });
}

#[test]
fn running_out_of_memory_anywhere_in_start_up_is_typed() {
    simulate("--skip-arithmetic", || {
        let model = Checkpoint::new();
        let fail_at = |chance| {
            fs::write(state("fault"), format!("out-of-memory@{chance}")).unwrap();
            start(&model).err()
        };
        let failures: Vec<Failure> = (0..).map_while(fail_at).collect();
        assert!(failures.iter().all(|failure| failure.reason == Reason::DeviceOutOfMemory), "{failures:#?}");
        let mut phases: Vec<_> = failures.iter().map(|failure| failure.device.unwrap().phase).collect();
        phases.dedup();
        assert_eq!(
            phases,
            [Opening, LoadingKernels, Allocating, Tuning, SelfTesting, WarmingUp, CapturingGraphs, AllocatingCache]
        );

        let (cache, layout) = (failures.last().unwrap().device.unwrap(), model.plan(Gpu::open().ok().as_ref()).layout);
        let planned = layout.buffers().iter().filter(|buffer| buffer.kind.is_cache()).map(|buffer| buffer.total());
        assert_eq!(cache.requested_bytes, Some(planned.sum()));
        assert!(cache.free_bytes > Some(Bytes::mib(3 << 10)));
    });
}

#[test]
fn a_failure_in_a_step_is_typed_and_a_sticky_one_stays() {
    simulate("--skip-arithmetic", || {
        let (model, gpu) = (Checkpoint::new(), Gpu::open().unwrap());
        for (fault, reason, words) in [
            ("out-of-memory", Reason::DeviceOutOfMemory, "ran out of memory"),
            // As a later driver's might be.
            ("unknown-error", Reason::DeviceFault, "gave status 12345"),
            ("illegal-address", Reason::DeviceFault, "gave CUDA_ERROR_ILLEGAL_ADDRESS"),
        ] {
            let (mut backend, plan) = (model.load(&gpu, &settings()).unwrap(), model.plan(Some(&gpu)).plan);
            let mut scheduler = Scheduler::new(plan.limits, plan.requests, RAGGED.vocab);
            scheduler.submit(RequestId(1), generation(5, 50, Sampling::GREEDY));
            (0..5).for_each(|_| scheduler.step(backend.as_mut()).unwrap());
            fs::write(state("fault"), fault).unwrap();
            let failure = (0..2).find_map(|_| scheduler.step(backend.as_mut()).err()).unwrap();
            assert_eq!((failure.reason, failure.device.unwrap().phase), (reason, Running), "{failure}");
            assert!(failure.message.contains(words), "{failure}");
        }
        let failure = model.load(&gpu, &settings()).err().unwrap();
        assert!(failure.message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{failure}");
    });
}

#[test]
fn one_gpu_running_out_of_memory_is_named_while_the_other_waits_for_it_in_nccl() {
    simulate("--gpus 2 --memory 64Gi --skip-arithmetic", || {
        let (Checkpoint { model, weights, .. }, gpus) = (&Checkpoint::new(), Gpu::open_several(2).unwrap());
        let sizing = Sizing { gpus: Some(2), max_sequences: Some(1), ..Sizing::default() };
        let Planned { plan, layout, .. } = &plan_on(model, &sizing, HostLimit::Unknown, Some(gpus[0].card())).unwrap();
        let settings = &crate::Settings { guard_buffers: false, ..settings() };
        let fail_at = |chance| {
            fs::write(state("fault"), format!("out-of-memory@{chance}:1")).unwrap();
            let (gpu, limits) = (&gpus[0], &plan.limits);
            let loader =
                Loader { gpu, model, weights, layout, limits, settings, keeping: None, on_progress: &mut |_| {} };
            let failure = loader.load_with(&gpus[1..]).err().unwrap();
            assert_eq!(
                (failure.reason, failure.device.unwrap().gpu),
                (Reason::DeviceOutOfMemory, Some(1)),
                "{failure}"
            );
            failure.message
        };
        assert!((0..).map(fail_at).any(|message| message.contains("ncclCommInitRank needed more")));
    });
}
