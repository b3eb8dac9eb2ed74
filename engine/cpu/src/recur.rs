//! Linear attention. A task takes one head of one sequence through all its rows, so its state stays in that core's cache.

use plimsoll_model::{Program, Recur, Value};
use plimsoll_scheduler::{BlockId, StateSlots, Step};

use crate::kernels::linear::LinearLayer;
use crate::matrix::Shared;
use crate::model::Machine;
use crate::simd::Simd;

impl<S: Simd> Machine<S> {
    pub(crate) fn recur(&mut self, program: &Program, recur: &Recur, step: &Step) {
        let (state, states) = program.cache.state.zip(self.states.as_mut()).expect("the program keeps a state");
        let weights = [Some(recur.convolution), recur.bias, Some(recur.decay), recur.norm];
        let [convolution, bias, decay, scales] = weights.map(|it| self.parameters.optional(it));
        let (simd, heads, states) = (self.simd, state.heads, Shared::new(&mut states[recur.copy]));
        let layer = LinearLayer { heads, convolution, bias, decay, scales, epsilon: program.norm_epsilon };
        let [projected, gates, output] = self.values.get([Value::LinearIn, Value::LinearGates, Value::LinearOut]);
        let inputs = [&*projected, &*gates].map(|region| (&region[0], region.width()));
        let (width, output) = (output.width(), Shared::new(&mut output[0]));

        self.pool.run(step.chunks.len() * heads.value_heads, &|task| {
            let (chunk, head) = (&step.chunks[task / heads.value_heads], task % heads.value_heads);
            let StateSlots { from, to, copies } = chunk.state;
            let place = |slot: BlockId| {
                let start = slot as usize * state.width() + head * heads.head_state();
                start..start + heads.head_state()
            };
            // SAFETY: no other chunk has a slot that this one writes, and each head has its own part of a slot.
            let own = unsafe { states.part(place(to)) };
            match from {
                None => own.fill(0.0),
                // SAFETY: it is another slot, which the step only reads.
                Some(from) if from != to => own.copy_from_slice(unsafe { states.read(place(from)) }),
                Some(_) => {}
            }
            for (done, row) in (1..).zip(chunk.rows.clone()) {
                let start = row * width + head * heads.value_dim;
                // SAFETY: each head of each row has one task.
                let output = unsafe { output.part(start..start + heads.value_dim) };
                layer.advance(simd, head, inputs.map(|(all, width)| &all[row * width..][..width]), own, output);
                for (_, slot) in copies.into_iter().flatten().filter(|(rows, _)| *rows == done) {
                    // SAFETY: as for its own slot.
                    unsafe { states.part(place(slot)) }.copy_from_slice(own);
                }
            }
        });
    }
}
