//! Gives each GEMM its place in a slot for LoRA adapters.

use super::Lowering;
use crate::padded;
use crate::program::*;

impl Lowering<'_> {
    /// That of a GEMM of this layer, whose weights have been read.
    pub(super) fn lora_of(&mut self, linear: &Linear) -> Option<Lora> {
        if !self.model.takes_adapters {
            return None;
        }
        let of_layer = self.parts.iter().rev().take_while(|part| part.layer == self.layer);
        let mut parts: Vec<_> = of_layer.filter(|part| part.place.param == linear.weights).collect();
        parts.sort_by_key(|part| part.place.first_row);
        let targets = parts.chunk_by(|one, next| one.module == next.module).map(LoraTarget::of).collect();
        self.lora(targets, [self.spec(linear.weights).rows, linear.inputs], None)
    }

    pub(super) fn embedding_lora(&mut self, embedding: Param) {
        let (model, outputs) = (self.model, vec![(0..self.model.hidden, 0, 1)]);
        let whole = [model.hidden, model.vocab];
        let target = LoraTarget { module: model.embedding.into(), whole, inputs: self.tokens(), outputs };
        let lora = self.lora(vec![target], [model.hidden, self.spec(embedding).rows], Some(model.embedding_scale));
        self.ops.extend(lora.map(Op::EmbedLora));
    }

    /// A term with so many outputs and inputs, if the model takes adapters.
    pub(super) fn lora(
        &mut self,
        targets: Vec<LoraTarget>,
        [outputs, inputs]: [usize; 2],
        embedding_scale: Option<f32>,
    ) -> Option<Lora> {
        let mut ends = [padded(outputs); MAX_LORA_SECTIONS];
        ends.iter_mut().zip(&targets[1..]).for_each(|(end, next)| *end = next.outputs[0].0.start);
        let (index, offset) = (self.adapted.terms.len(), self.adapted.slot_values());
        let lora = Lora { index, offset, inputs: padded(inputs), ends, sections: targets.len() };
        self.model.takes_adapters.then(|| self.adapted.terms.push_mut(LoraTerm { lora, targets, embedding_scale }).lora)
    }
}
