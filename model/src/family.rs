//! A block as data: its layers in order, their options, and their tensors' names in transformers. The buckets, the
//! weights and every pass are made from this one list. Llama, Qwen2 and Qwen3 differ only in the options.

use crate::Architecture;
use crate::ops::Heads;

/// A layer reads the residual stream through its `norm`, and adds its result to the stream.
pub(crate) struct LayerSpec {
    pub norm: String,
    pub kind: KindSpec,
}

pub(crate) enum KindSpec {
    Attention { heads: Heads, qkv: Projection, out: Projection, head_norms: Option<HeadNormNames> },
    Mlp { gate_up: Projection, down: Projection },
}

pub(crate) struct HeadNormNames {
    pub queries: String,
    pub keys: String,
}

/// Modules that have one input, and are multiplied as one.
pub(crate) struct Projection {
    /// Each one's name, and the width of its output.
    pub parts: Vec<(String, i64)>,
    inputs: i64,
    pub bias: bool,
}

pub(crate) fn block(model: &Architecture, index: usize) -> Vec<LayerSpec> {
    let name = |module: &str| format!("model.layers.{index}.{module}");
    let projection = |parts: &[(&str, i64)], inputs, bias| Projection {
        parts: parts.iter().map(|(module, outputs)| (name(module), *outputs)).collect(),
        inputs,
        bias,
    };
    let Architecture { hidden, intermediate, .. } = *model;
    let (queries, keys) = model.attention_widths();
    let qkv = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
    let head_norms = HeadNormNames { queries: name("self_attn.q_norm"), keys: name("self_attn.k_norm") };
    let attention = KindSpec::Attention {
        heads: model.attention_heads(),
        qkv: projection(&qkv, hidden, model.qkv_bias),
        out: projection(&[("self_attn.o_proj", hidden)], queries, model.out_bias),
        head_norms: model.qk_norm.then_some(head_norms),
    };
    let mlp = KindSpec::Mlp {
        gate_up: projection(&[("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)], hidden, model.mlp_bias),
        down: projection(&[("mlp.down_proj", hidden)], intermediate, model.mlp_bias),
    };
    vec![
        LayerSpec { norm: name("input_layernorm"), kind: attention },
        LayerSpec { norm: name("post_attention_layernorm"), kind: mlp },
    ]
}

/// The name and the shape of each of a block's tensors. Checkpoints depend on this order: the projections, the
/// layers' norms, and then the norms within layers.
pub(crate) fn tensors(block: &[LayerSpec], hidden: i64) -> Vec<(String, Vec<i64>)> {
    let mut tensors = Vec::new();
    for Projection { parts, inputs, bias } in block.iter().flat_map(LayerSpec::projections) {
        tensors.extend(parts.iter().map(|(module, outputs)| (format!("{module}.weight"), vec![*outputs, *inputs])));
        if *bias {
            tensors.extend(parts.iter().map(|(module, outputs)| (format!("{module}.bias"), vec![*outputs])));
        }
    }
    tensors.extend(block.iter().map(|layer| (format!("{}.weight", layer.norm), vec![hidden])));
    for layer in block {
        if let KindSpec::Attention { heads, head_norms: Some(HeadNormNames { queries, keys }), .. } = &layer.kind {
            tensors.extend([queries, keys].map(|module| (format!("{module}.weight"), vec![heads.size])));
        }
    }
    tensors
}

impl LayerSpec {
    pub fn projections(&self) -> [&Projection; 2] {
        match &self.kind {
            KindSpec::Attention { qkv, out, .. } => [qkv, out],
            KindSpec::Mlp { gate_up, down } => [gate_up, down],
        }
    }
}

impl Projection {
    /// `[out, in]`.
    pub fn shape(&self) -> [i64; 2] {
        [self.parts.iter().map(|(_, outputs)| outputs).sum(), self.inputs]
    }
}
