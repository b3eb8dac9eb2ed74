use fastrand::Rng;
use plimsoll_plan::BufferKind::*;
use plimsoll_plan::Dtype::{F32, Fp8};
use plimsoll_plan::{BLOCK_TOKENS, ModelShape, padded};
use plimsoll_scheduler::{Carried, Choice, Readout};

use super::{Rig, assert_close, for_every_shape, from_fp8, multiplied_in, step_of, to_fp8};
use crate::batch::Work;
use crate::records::{NONE, Scored};
use crate::tests::reference::{self, random};
use crate::tests::{SHAPES, on_every_gpu};

/// For sums in `f32`, and for the fast functions.
const SLACK: f64 = 2e-5;

fn matrix(rng: &mut Rng, rows: usize, width: usize, scale: f64) -> Vec<Vec<f64>> {
    (0..rows).map(|_| random(rng, width, scale)).collect()
}

#[test]
fn embedding_takes_carried_tokens_and_turns_far_positions_accurately() {
    for_every_shape(|gpu, shape, cached| {
        let (rng, mut step) = (&mut Rng::with_seed(2), step_of(&[(14, 3), (131_071, 1), (0, 1)]));
        step.tokens = vec![300, 0, 17, 1, 1];
        step.carried = vec![Carried { row: 3, readout: 1 }, Carried { row: 4, readout: 0 }];
        // One KV head of one layer keeps so long a cache small.
        let shape = ModelShape { layers: 1, kv_heads: 1, heads: shape.heads / shape.kv_heads, ..shape };
        let rig = Rig::new(gpu, shape, cached, &step, 6);
        let (format, frequencies, gain) =
            (rig.formats.activation, &rig.config.rope_frequencies, f64::from(rig.config.rope_gain));
        let (table, scales) = (matrix(rng, shape.vocab, shape.hidden, 0.5), matrix(rng, 1, shape.hidden, 2.0));
        rig.write(Embedding, 0, format, &table);
        rig.write(Norm, 0, F32, &scales);
        rig.stream.write(rig.arena.address(Frequencies), frequencies).unwrap();
        rig.stream.write(rig.arena.address(Drawn), &[NONE, 299].map(|token| Scored { token, logprob: 0.0 })).unwrap();
        rig.stream.write(rig.cache.address(CachedTokens), &vec![NONE; step.blocks.len() * BLOCK_TOKENS]).unwrap();

        rig.send(&step, Work { rows: 6, ..Work::of(&step, rig.group()) }).embed().unwrap();
        let (residual, normed) = (rig.read(Residual, 0, F32), rig.read(Normed, 0, format));
        let (rotation, tokens) = (rig.read(Rotation, 0, F32), rig.read_as::<i32>(CachedTokens, 0));
        let unit: Vec<f64> = (0..shape.head_dim).map(|dim| f64::from(dim < shape.head_dim / 2) * gain).collect();
        for (row, token) in [300, 0, 17, 299, 0].into_iter().enumerate() {
            let (chunk, position) = step.locate(row);
            assert_eq!(tokens[step.slot(chunk, position)], token as i32);
            assert_close(&residual[row], &table[token], F32, 0.0);
            let expected = reference::rms_norm(&table[token], &scales[0], rig.config.norm_epsilon);
            assert_close(&normed[row], &expected, format, SLACK);
            assert_close(&rotation[row], &reference::rotate(&unit, position, frequencies), F32, 3e-6);
        }
        assert_eq!(tokens.iter().filter(|&&token| token != NONE).count(), 5, "the idle row must cache nothing");
    });
}

#[test]
fn norms_add_to_the_residual_stream_or_gather_from_it() {
    for_every_shape(|gpu, shape, cached| {
        let (rng, mut step) = (&mut Rng::with_seed(3), step_of(&[(0, 5)]));
        step.readouts = [0, 2, 4].map(|row| Readout { row, choice: Choice::Given(0), logprobs: None }).into();
        let rig = Rig::new(gpu, shape, cached, &step, 5);
        let (format, scales) = (rig.formats.activation, matrix(rng, 1, shape.hidden, 2.0));
        let (mut residual, projected) = (matrix(rng, 5, shape.hidden, 4.0), matrix(rng, 5, shape.hidden, 0.25));
        // An outlier whose square f16 cannot hold.
        residual[2][shape.hidden - 1] = 30_000.0;
        [1, 2 * shape.layers].into_iter().for_each(|norm| rig.write(Norm, norm, F32, &scales));
        rig.write(Residual, 0, F32, &residual);
        rig.write(Projected, 0, F32, &projected);
        let sum = |row: usize| reference::add(&residual[row], &projected[row]);
        let assert_normed = |rows: &[usize]| {
            for (got, &row) in rig.read(Normed, 0, format).iter().zip(rows) {
                assert_close(got, &reference::rms_norm(&sum(row), &scales[0], rig.config.norm_epsilon), format, SLACK);
            }
        };

        let launch = rig.send(&step, Work { readouts: 4, ..Work::of(&step, rig.group()) });
        launch.gather_norm(&(1..4)).unwrap();
        assert_normed(&[2, 4]);
        launch.add_norm(1).unwrap();
        assert_normed(&[0, 1, 2, 3, 4]);
        rig.read(Residual, 0, F32).iter().enumerate().for_each(|(row, got)| assert_close(got, &sum(row), F32, 0.0));
    });
}

#[test]
fn queries_and_keys_are_biased_normed_and_turned_and_only_their_own_slots_are_written() {
    for_every_shape(|gpu, shape, cached| {
        let (rng, step) = (&mut Rng::with_seed(4), step_of(&[(13, 5), (47, 1)]));
        let rig = Rig::new(gpu, shape, cached, &step, 7);
        let (cached, frequencies, dim) = (rig.formats.cached, &rig.config.rope_frequencies, shape.head_dim);
        let unit: Vec<f64> = (0..dim).map(|index| f64::from(index < dim / 2)).collect();
        let rotation: Vec<_> = (0..6).map(|row| reference::rotate(&unit, step.locate(row).1, frequencies)).collect();
        let qkv = matrix(rng, 7, shape.qkv_width(), 4.0);
        let unwritten = vec![vec![f64::NAN; BLOCK_TOKENS * dim]; step.blocks.len() * shape.kv_heads];
        let (biases, norms) = (matrix(rng, shape.qkv_width(), 1, f64::from(shape.qkv_bias)), matrix(rng, 2, dim, 2.0));
        shape.qkv_bias.then(|| rig.write(QkvBias, 1, F32, &biases));
        shape.qk_norm.then(|| rig.write(HeadNorm, 1, F32, &norms));
        rig.write(Rotation, 0, F32, &rotation);
        rig.write(Qkv, 0, rig.formats.activation, &qkv);
        [Keys, Values].into_iter().for_each(|kind| rig.write(kind, 1, cached, &unwritten));

        rig.send(&step, Work { rows: 7, ..Work::of(&step, rig.group()) }).rotate_and_cache(1).unwrap();
        let [keys, values] = [Keys, Values].map(|kind| rig.read(kind, 1, cached));
        let queries = rig.read(Qkv, 0, multiplied_in(cached));
        for (row, qkv) in qkv[..6].iter().enumerate() {
            let (chunk, position) = step.locate(row);
            let (block, slot) = (step.slot(chunk, position) / BLOCK_TOKENS, position % BLOCK_TOKENS);
            let heads_of = |cache: &[Vec<f64>]| -> Vec<f64> {
                let pages = &cache[block * shape.kv_heads..][..shape.kv_heads];
                pages.iter().flat_map(|page| &page[slot * dim..][..dim]).copied().collect()
            };
            let (qkv, query_width) = (reference::add(qkv, &biases.concat()), shape.query_width());
            let turned = |heads: &[f64], scales: &[f64]| {
                let normed =
                    heads.chunks(dim).flat_map(|head| reference::rms_norm(head, scales, rig.config.norm_epsilon));
                reference::rotate(&if shape.qk_norm { normed.collect() } else { heads.to_vec() }, position, frequencies)
            };
            let (key, value) = qkv[query_width..].split_at(shape.kv_width());
            let slack = if cached == Fp8 { from_fp8(1) / 2.0 } else { SLACK };
            let query = turned(&qkv[..query_width], &norms[0]);
            assert_close(&queries[row][..query_width], &query, multiplied_in(cached), SLACK);
            assert_close(&heads_of(&keys), &turned(key, &norms[1]), cached, slack);
            assert_close(&heads_of(&values), value, cached, slack);
        }
        let written = keys.iter().chain(&values).flatten().filter(|value| !value.is_nan()).count();
        assert_eq!(written, 6 * 2 * shape.kv_width());
    });
}

#[test]
fn an_8_bit_cache_takes_the_nearest_value_or_the_even_one_and_saturates() {
    on_every_gpu(|gpu| {
        let (shape, step) = (ModelShape { qkv_bias: false, kv_heads: 1, heads: 4, ..SHAPES[3].0 }, step_of(&[(0, 16)]));
        let rig = Rig::new(gpu, shape, Fp8, &step, 16);
        // Each code, and each quarter of the way to the next.
        let between = |index: usize| {
            let (code, part) = ((index / 4).min(125) as u8, (index % 4) as f64 / 4.0);
            (1.0 - part) * from_fp8(code) + part * from_fp8(code + 1)
        };
        let mut values: Vec<f64> = (0..512).map(|index| between(index) * [1.0, 1.0, -1.0][index % 3]).collect();
        values[508..].copy_from_slice(&[448.0, 480.0, -60_000.0, f64::INFINITY]);
        let before = vec![0.0; shape.qkv_width() - shape.head_dim];
        let rows: Vec<_> = values.chunks(shape.head_dim).map(|value| [&before, value].concat()).collect();
        rig.write(Qkv, 0, rig.formats.activation, &rows);

        rig.send(&step, Work::of(&step, rig.group())).rotate_and_cache(0).unwrap();
        assert_eq!(rig.read_as::<u8>(Values, 0), values.into_iter().map(to_fp8).collect::<Vec<_>>());
    });
}

#[test]
fn the_gate_is_replaced_by_its_silu_times_the_up_projection() {
    for_every_shape(|gpu, shape, cached| {
        let (rng, step) = (&mut Rng::with_seed(5), step_of(&[(0, 3)]));
        let rig = Rig::new(gpu, shape, cached, &step, 3);
        let (format, width) = (rig.formats.activation, padded(shape.intermediate));
        let gates = [1.0, 8.0, 256.0].map(|scale| random(rng, width, scale));
        let ups = matrix(rng, 3, width, 2.0);
        let rows: Vec<Vec<f64>> = gates.iter().zip(&ups).map(|(gate, up)| [&gate[..], up].concat()).collect();
        rig.write(GateUp, 0, format, &rows);

        rig.send(&step, Work::of(&step, rig.group())).swiglu().unwrap();
        for (row, got) in rig.read(GateUp, 0, format).iter().enumerate() {
            assert_close(got, &[reference::swiglu(&gates[row], &ups[row]), ups[row].clone()].concat(), format, SLACK);
        }
    });
}
