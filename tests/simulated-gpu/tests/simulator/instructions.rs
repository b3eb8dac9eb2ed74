//! Correct kernels give the right answers.

use half::{bf16, f16};

use crate::harness::*;

const TENSOR: &str = include_str!("kernels/tensor.cu");
const COOPERATION: &str = include_str!("kernels/cooperation.cu");

#[test]
fn mma_and_ldmatrix_agree_with_a_plain_product() {
    in_both_orders(|gpu| {
        let a: Vec<_> = (0..256).map(|n| (n * 37 % 101 - 50) as f32).collect();
        let b: Vec<_> = (0..128).map(|n| (n * 53 % 89 - 44) as f32).collect();
        let element = |n: usize| 1.0 + (0..16).map(|k| a[n / 8 * 16 + k] * b[k * 8 + n % 8]).sum::<f32>();
        let expected: Vec<_> = (0..128).map(element).collect();

        for (name, variant) in [("product", 0), ("product", 1), ("product", 2), ("product_by_hand", 1)] {
            let bits = |&x: &f32| if variant == 0 { bf16::from_f32(x).to_bits() } else { f16::from_f32(x).to_bits() };
            let [a, b] = [&a, &b].map(|matrix| gpu.upload(&matrix.iter().map(bits).collect::<Vec<_>>()));
            let c = gpu.allocate(512);
            ok(gpu.launch(kernel(TENSOR, name), [1, 32, 0], &[a, b, c, variant]));
            assert_eq!(gpu.download::<f32>(c, 128), expected, "{name}, variant {variant}");
        }
    });
}

#[test]
fn wgmma_agrees_with_a_plain_product_and_its_operands_must_stay_until_the_wait() {
    explained("--arch sm_90", &["was written while a wgmma read it"], || {
        let gpu = Gpu::open();
        let a: Vec<_> = (0..1024).map(|n| (n * 37 % 101 - 50) as f32).collect();
        let b: Vec<_> = (0..128).map(|n| (n * 53 % 89 - 44) as f32).collect();
        let element = |n: usize| 1.0 + (0..16).map(|k| a[n / 8 * 16 + k] * b[k * 8 + n % 8]).sum::<f32>();
        let expected: Vec<_> = (0..512).map(element).collect();

        let bits = |&x: &f32| f16::from_f32(x).to_bits();
        let [a, b] = [&a, &b].map(|matrix| gpu.upload(&matrix.iter().map(bits).collect::<Vec<_>>()));
        let product =
            load(&compile(include_str!("kernels/wgmma.cu"), &["-arch=sm_90a", "-lineinfo"]), "product").unwrap();
        for variant in [0, 1] {
            let c = gpu.allocate(2048);
            ok(gpu.launch(product, [1, 128, 0], &[a, b, c, variant]));
            assert_eq!(gpu.download::<f32>(c, 512), expected, "variant {variant}");
        }
        ok(gpu.launch(product, [1, 128, 0], &[a, b, gpu.allocate(2048), 2]));
        assert_eq!(gpu.synchronise(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn fp8_is_rounded_to_even_saturates_and_is_multiplied() {
    simulated("--arch sm_89", |gpu| {
        let roundings =
            [(17.0, 16.0), (19.0, 20.0), (-3.0, -3.0), (1e9, 448.0), (0.003, 0.003_906_25), (15.6, 16.0), (0.0, 0.0)];
        let (a, rounded): (Vec<f32>, Vec<f32>) = (0..512).map(|n| roundings[n * n % 11 % 7]).unzip();
        let b: Vec<_> = (0..256).map(|n| (n * 53 % 7 - 3) as f32).collect();
        let element = |n: usize| (0..32).map(|k| rounded[n / 8 * 32 + k] * b[k * 8 + n % 8]).sum::<f32>();
        let (product, c) = (kernel(include_str!("kernels/fp8.cu"), "product"), gpu.allocate(512));
        ok(gpu.launch(product, [1, 32, 0], &[gpu.upload(&a), gpu.upload(&b), c]));
        assert_eq!(gpu.download::<f32>(c, 128), (0..128).map(element).collect::<Vec<_>>());
    });
}

#[test]
fn lanes_shuffle_vote_and_meet_again() {
    fn collatz(n: i32) -> i32 {
        if n == 1 { 0 } else { 1 + collatz(if n % 2 == 1 { 3 * n + 1 } else { n / 2 }) }
    }
    let expected: [fn(i32) -> i32; 9] = [
        |lane| lane / 8 * 8 + 3,
        |lane| if lane % 16 < 2 { lane } else { lane - 2 },
        |lane| if lane < 27 { lane + 5 } else { lane },
        |lane| lane ^ 4,
        |_| 0xaaaa_aaaa_u32 as i32,
        |_| -24,
        |lane| 0xffff << (lane / 16 * 16),
        |lane| if lane < 8 { 28 } else { 1 },
        |lane| collatz((lane ^ 1) + 1),
    ];
    in_both_orders(|gpu| {
        let out = gpu.allocate(9 * 128);
        ok(gpu.launch(kernel(COOPERATION, "warp_operations"), [1, 32, 0], &[out]));
        for (row, (got, expected)) in gpu.download::<i32>(out, 9 * 32).chunks(32).zip(expected).enumerate() {
            assert_eq!(got, (0..32).map(expected).collect::<Vec<_>>(), "row {row}");
        }
    });
}

#[test]
fn a_full_block_counts_with_barriers_and_atomics_while_some_threads_exit() {
    in_both_orders(|gpu| {
        let (count, totals) = (kernel(COOPERATION, "count"), gpu.upload(&[0u64; 2]));
        assert_eq!(gpu.launch(count, [3, 1024, 100_000], &[totals, 1000]), CUDA_ERROR_INVALID_VALUE);
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        ok(unsafe { sys::cuFuncSetAttribute(count, attribute, 100_000) });
        ok(gpu.launch(count, [3, 1024, 100_000], &[totals, 1000]));
        assert_eq!(gpu.download::<u64>(totals, 2), [3 * 499_500, 500 << 32]);
    });
}

#[test]
fn an_asynchronous_copy_is_poison_until_its_group_is_waited_for() {
    simulated("", |gpu| {
        let out = gpu.allocate(32);
        ok(gpu.launch(kernel(COOPERATION, "copy_groups"), [1, 1, 0], &[gpu.upload(&[1, 2, 3, 4]), out]));
        assert_eq!(gpu.download::<i32>(out, 8), [1, 2, 0, 0, -1, -1, -1, -1]);
    });
}

#[test]
fn the_maths_library_runs_from_both_compilers() {
    for options in ["--cuda 12 --arch sm_75", "--cuda 13 --arch sm_90"] {
        simulated(options, |gpu| {
            let inputs: Vec<_> = (1..=40).map(|n| n as f32 / 16.0).collect();
            let values = gpu.upload(&inputs);
            let source = &COOPERATION[COOPERATION.find("__constant__").unwrap()..];
            ok(gpu.launch(kernel(source, "library_functions"), [1, 40, 0], &[values]));
            for (n, got) in gpu.download::<f32>(values, 40).into_iter().enumerate() {
                let x = f64::from(inputs[n]) * [0.5, 4.0][n % 2];
                let expected = x.exp() + x.ln() + x.tanh() + x.sin() + x.sqrt().recip() + x / 3.0;
                assert!((f64::from(got) / expected - 1.0).abs() < 1e-6, "{got} is not {expected}");
            }
        });
    }
}

/// Instructions at their edges, and what each leaves in `r`. `s`, `h`, `g`, `d` and `p` are spare registers.
const CASES: &[(&str, u32)] = &[
    ("mul.hi.u32 r, 0xffffffff, 3;", 2),
    ("mul.hi.s32 r, -1, 3;", !0),
    ("mul.hi.u64 d, -1, -1; cvt.u32.u64 r, d;", !1),
    ("mad.wide.s32 d, -2, 0x40000000, -1; mov.b64 {_, r}, d;", !0),
    ("div.s32 r, -7, 2;", -3i32 as u32),
    ("rem.s32 r, -7, 2;", !0),
    ("abs.s32 r, -7;", 7),
    ("shl.b32 r, 1, 32;", 0),
    ("shr.s32 r, -8, 40;", !0),
    ("mov.b16 h, 0x8000; shr.u16 h, h, 15; cvt.u32.u16 r, h;", 1),
    ("shf.l.wrap.b32 r, 0xf0000000, 1, 36;", 0x1f),
    ("shf.r.clamp.b32 r, 1, 2, 99;", 2),
    ("bfe.u32 r, 0xabcd, 4, 8;", 0xbc),
    ("bfe.s32 r, 0xabcd, 4, 8;", 0xffff_ffbc),
    ("bfi.b32 r, 0x123, 0xffff, 4, 8;", 0xf23f),
    ("bfind.u32 r, 0x50;", 6),
    ("prmt.b32 r, 0x33228100, 0x77665544, 0x9741;", 0xff77_4481),
    ("lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
    ("cvt.sat.u8.s32 r, 300;", 255),
    ("cvt.s32.s8 r, 0x180;", -128i32 as u32),
    ("cvt.rni.s32.f32 r, 2.5;", 2),
    ("cvt.rmi.s32.f32 r, -0.5;", !0),
    ("cvt.rzi.u32.f32 r, -3.0;", 0),
    ("cvt.rz.f32.u32 r, 0xffffffff;", 0x4f7f_ffff),
    ("cvt.rn.bf16x2.f32 r, 1.0, 0f3f818000;", 0x3f80_3f82),
    ("cvt.rn.f16x2.f32 r, 65520.0, -2.0;", 0x7c00_c000),
    ("mov.b32 r, 0x40003c00; fma.rn.f16x2 r, r, r, r;", 0x4600_4000),
    ("mov.b16 h, 0x4000; mov.b16 g, 0x3f80; fma.rn.bf16 h, h, h, g; mov.b32 r, {h, g};", 0x3f80_40a0),
    ("mov.b32 r, 0x64096403; mov.b32 s, 0x64086408; sub.f16x2 r, r, s;", 0x3c00_c500),
    ("mov.b32 r, 0x7bff3c01; mul.rn.f16x2 r, r, r;", 0x7c00_3c02),
    ("mov.b32 r, 0x40003f80; fma.rn.bf16x2 r, r, r, r;", 0x40c0_4000),
    ("mov.b32 r, 0x43094303; mov.b32 s, 0x43084308; sub.bf16x2 r, r, s;", 0x3f80_c0a0),
    ("mov.b32 r, 0xc0403f81; mul.bf16x2 r, r, r;", 0x4110_3f82),
    ("add.rp.f32 r, 1.0, 0f30000000;", 0x3f80_0001),
    ("mul.ftz.f32 r, 0f00800000, 0.5;", 0),
    ("max.f32 r, 0f7fc00000, 2.0;", 0x4000_0000),
    ("copysign.f32 r, -1.0, 2.0;", 0xc000_0000),
    ("setp.ltu.f32 p, 0f7fc00000, 0.0; selp.u32 r, 1, 0, p;", 1),
    ("setp.ne.f32 p, 0f7fc00000, 0.0; selp.u32 r, 1, 0, p;", 0),
    ("setp.lt.u32 p, -1, 0; mov.b32 r, 5; @!p mov.b32 r, 6;", 6),
];

#[test]
fn instructions_keep_to_their_definitions() {
    simulated("--arch sm_90", |gpu| {
        let declarations = ".reg .b32 r, s; .reg .b16 h, g; .reg .b64 d; .reg .pred p;";
        let line = |(n, (case, _)): (usize, _)| {
            format!("asm volatile(\"{{{declarations} {case} mov.b32 %0, r;}}\" : \"=r\"(out[{n}]));\n")
        };
        let body: String = CASES.iter().copied().enumerate().map(line).collect();
        let out = gpu.allocate(4 * CASES.len());
        let cases = kernel(&format!("extern \"C\" __global__ void cases(int* out) {{ {body} }}"), "cases");
        ok(gpu.launch(cases, [1, 1, 0], &[out]));
        for (got, (case, expected)) in gpu.download::<u32>(out, CASES.len()).iter().zip(CASES) {
            assert_eq!(got, expected, "{case} gave {got:#x}");
        }
    });
}
