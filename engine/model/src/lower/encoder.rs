//! Lowers an encoder.

use super::{Lowering, Section};
use crate::program::*;
use crate::{Encoder, Ffn, Layer, Mixer, Norms};

impl Lowering<'_> {
    pub(super) fn embed_input(&mut self, encoder: &Encoder) {
        let (&Encoder { tables, positions, first_position, token_types, .. }, hidden) = (encoder, self.model.hidden);
        let used = first_position..first_position + self.model.max_positions.0;
        let positions = self.table(tables[0], [positions, hidden], std::slice::from_ref(&used));
        // A pair's second text has the second type, if there is one.
        let second = token_types.min(2) - 1;
        let types = self.table(tables[1], [token_types, hidden], &[0..1, second..second + 1]);
        self.ops.push(Op::EmbedInput { positions, types });
        self.layer_norm(self.model.norm, None);
    }

    pub(super) fn encoder_layer(&mut self, encoder: &Encoder, layer: &Layer) {
        let (Some(Mixer::Attention(attention)), Some(Ffn::Dense(mlp)), Norms { after: Some(norms), .. }) =
            (layer.mixer, layer.ffn, layer.norms)
        else {
            unreachable!("an encoder's layer has attention, an MLP, and a norm after each")
        };
        let (hidden, heads, width) = (self.model.hidden, attention.heads, attention.heads.query_width());
        let sections = [0, 1, 2].map(|index| Section { first_row: index * width, ..Section::of(width, 0..width) });
        let weights = self.matrix(Projection::Qkv, heads.qkv_width(), hidden);
        self.merge(attention.qkv, &sections, hidden, weights);
        self.multiply(Projection::Qkv, weights, Value::Qkv, Epilogue::Store);
        let bias = self.column(Role::Bias, heads.qkv_width(), attention.qkv, &sections);
        self.ops.push(Op::Bidirectional(Bidirectional { heads, bias }));
        let attended = self.value(Value::Attended, width);
        self.add_and_norm(Projection::Out, attention.out, (attended, width), norms[0]);

        let (inner, all) =
            (mlp.intermediate, [Section::of(mlp.intermediate, 0..mlp.intermediate), Section::of(0, 0..0)]);
        let weights = self.matrix(Projection::GateUp, inner, hidden);
        self.merge(mlp.gate_up, &all, hidden, weights);
        let activated = self.multiply(Projection::GateUp, weights, Value::Intermediate, Epilogue::Store);
        let bias = self.column(Role::Bias, crate::padded(inner), mlp.gate_up, &all);
        self.ops.push(Op::Activate(Activate { bias, activation: encoder.activation }));
        self.add_and_norm(Projection::Down, mlp.down, (activated, inner), norms[1]);
    }

    fn add_and_norm(
        &mut self,
        projection: Projection,
        module: &'static str,
        input: (Operand, usize),
        norm: &'static str,
    ) {
        let linear = self.output(projection, module, input.0, input.1, input.1);
        self.push(linear);
        let bias = self.bias(module, self.model.hidden);
        self.layer_norm(norm, Some(bias));
    }

    fn layer_norm(&mut self, module: &'static str, bias: Option<Param>) {
        let (scales, shifts) = (self.norm(module, 1.0), self.bias(module, self.model.hidden));
        self.ops.push(Op::LayerNorm(LayerNorm { bias, scales, shifts }));
    }
}
