//! NCCL, with a thread for each of two cards.

use std::{
    ffi::c_void,
    fs,
    sync::{Barrier, LazyLock},
    thread,
};

use crate::harness::*;

const INVALID_ARGUMENT: u32 = 4;
const INVALID_USAGE: u32 = 5;
const F32: u32 = 7;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

static LIBRARY: LazyLock<libloading::Library> =
    LazyLock::new(|| unsafe { libloading::Library::new("libnccl.so.2") }.unwrap());

macro_rules! nccl {
    ($function:ident($($argument:expr => $type:ty),*)) => {
        unsafe { LIBRARY.get::<unsafe extern "C" fn($($type),*) -> u32>(stringify!($function)).unwrap()($($argument),*) }
    };
}

struct Rank<'a> {
    gpu: Gpu,
    index: usize,
    communicator: *mut c_void,
    barrier: &'a Barrier,
}

impl Rank<'_> {
    fn all_reduce(&self, [from, to]: [u64; 2], count: usize) -> u32 {
        nccl!(ncclAllReduce(from => u64, to => u64, count => usize, F32 => u32, 0 => u32,
            self.communicator => *mut c_void, self.gpu.stream => sys::CUstream))
    }

    fn all_gather(&self, [from, to]: [u64; 2], count: usize) -> u32 {
        nccl!(ncclAllGather(from => u64, to => u64, count => usize, F32 => u32,
            self.communicator => *mut c_void, self.gpu.stream => sys::CUstream))
    }

    /// Returns when both have allocated.
    fn upload(&self, values: &[f32]) -> u64 {
        let address = self.gpu.upload(values);
        self.barrier.wait();
        address
    }
}

fn on_two_ranks(options: &str, explanations: &[&str], body: impl Fn(&Rank) + Sync) {
    explained(&format!("--gpus 2 {options}"), explanations, || {
        let (mut id, barrier) = (Id([0; 128]), &Barrier::new(2));
        assert_eq!(nccl!(ncclGetUniqueId(&raw mut id => *mut Id)), 0);
        let run = |index: usize| {
            let (gpu, mut communicator) = (Gpu::on(index as i32), std::ptr::null_mut());
            let made = nccl!(ncclCommInitRank(&raw mut communicator => *mut *mut c_void, 2 => i32, id => Id,
                index as i32 => i32));
            assert_eq!(made, 0);
            body(&Rank { gpu, index, communicator, barrier });
        };
        thread::scope(|scope| [0, 1].into_iter().for_each(|index| _ = scope.spawn(move || run(index))));
    });
}

#[test]
fn collectives_sum_and_gather_in_a_stream_and_in_a_graph() {
    on_two_ranks("", &["wait for ever for a graph"], |rank| {
        let (own, all) = (rank.upload(&[1.0 + rank.index as f32, 10.0]), rank.upload(&[0.0; 4]));
        let graph = rank.gpu.capture(|| assert_eq!(rank.all_reduce([own, own], 2), 0)).unwrap();
        rank.barrier.wait();
        assert_eq!(rank.all_gather([own, all], 2), 0);
        (0..2).for_each(|_| ok(rank.gpu.replay(graph)));
        assert_eq!(rank.gpu.download::<f32>(all, 4), [1.0, 10.0, 2.0, 10.0]);
        assert_eq!(rank.gpu.download::<f32>(own, 2), [6.0, 40.0]);

        let destroy = || nccl!(ncclCommDestroy(rank.communicator => *mut c_void));
        assert_eq!(destroy(), INVALID_USAGE);
    });
}

#[test]
fn ranks_that_disagree_fail_for_good() {
    on_two_ranks("", &["(AllReduce of 1 F32), and rank 1 in call 0 (AllReduce of 2 F32)"], |rank| {
        let own = rank.upload(&[0.0; 2]);
        rank.all_reduce([own, own], 1 + rank.index);
        assert_eq!(rank.gpu.synchronise(), CUDA_ERROR_LAUNCH_FAILED);
    });
    on_two_ranks("--skip-arithmetic", &["and rank 1 in call 1 (AllReduce of 2 F32, captured)"], |rank| {
        let own = rank.upload(&[0.0; 2]);
        let graphs = [(); 2].map(|()| rank.gpu.capture(|| _ = rank.all_reduce([own, own], 2)).unwrap());
        rank.barrier.wait();
        ok(rank.gpu.replay(graphs[rank.index]));
        assert_eq!(rank.gpu.synchronise(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn bad_buffers_are_refused_and_each_algorithm_takes_memory_at_its_first_use() {
    on_two_ranks("--skip-arithmetic --neighbour 1Gi:1", &["overlap"], |rank| {
        let own = rank.upload(&vec![0.0; MIB / 4]);
        assert_eq!(rank.all_reduce([own, own + 4], 2), INVALID_ARGUMENT);
        assert_eq!(rank.all_reduce([own, own], MIB), INVALID_ARGUMENT);
        let free = [1, 2, MIB / 4].map(|count| {
            assert_eq!(rank.all_reduce([own, own], count), 0);
            rank.gpu.free_bytes() / MIB + 1024 * rank.index
        });
        assert_eq!(free, [48, 48, 96].map(|connections| 4096 - 300 - 96 - 2 - connections));
    });
}

#[test]
fn allocating_while_another_rank_waits_is_refused() {
    on_two_ranks("", &["allocating on card 1 can deadlock"], |rank| {
        let own = rank.upload(&[0.0]);
        if rank.index == 0 {
            rank.all_reduce([own, own], 1);
        }
        rank.barrier.wait();
        assert_eq!(rank.gpu.try_allocate(4), [CUDA_SUCCESS, CUDA_ERROR_ILLEGAL_STATE][rank.index]);
    });
}

#[test]
fn a_fault_on_one_card_leaves_the_other_waiting_until_it_aborts() {
    on_two_ranks("", &[], |rank| {
        let own = rank.upload(&[0.0]);
        if rank.index == 0 {
            fs::write(state_file("fault"), "illegal-address:1").unwrap();
        }
        rank.barrier.wait();
        assert_eq!(rank.all_reduce([own, own], 1), 0);
        rank.barrier.wait();
        if rank.index == 1 {
            return assert_eq!(rank.gpu.synchronise(), CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        assert_eq!([(); 3].map(|()| unsafe { sys::cuStreamQuery(rank.gpu.stream) }), [CUDA_ERROR_NOT_READY; 3]);
        assert_eq!(nccl!(ncclCommAbort(rank.communicator => *mut c_void)), 0);
        ok(rank.gpu.synchronise());
    });
}
