//! A decoder's parameters, or their gradients: views into a few flat buckets, which are what gets reduced,
//! updated and sent.

use std::collections::HashMap;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::ops::{Ops, product};
use crate::{Architecture, Compute, Source, bridge};

/// `y = x weight^T + bias`, with `weight` `[out, in]`.
pub(crate) struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// `weight` in the CPU kernel's layout, for decoding.
    packed: Option<Tensor>,
}

impl Linear {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let y = match &self.packed {
            Some(packed) => product::packed(x, packed),
            None if product::suits(&self.weight) => product::forward(x, &self.weight),
            None => return x.linear(&self.weight, self.bias.as_ref()),
        };
        self.bias.iter().fold(y, |y, bias| y + bias)
    }

    /// Adds to the layer's fp32 `gradient`, and returns that of its input `x`.
    pub fn backward(&self, ops: &dyn Ops, gradient: &Self, x: &Tensor, dy: &Tensor) -> Tensor {
        if let Some(bias) = &gradient.bias {
            ops.accumulate(bias, &dy.sum_dim_intlist(0, false, Kind::Float));
        }
        if product::suits(&self.weight) {
            product::accumulate(&gradient.weight, dy, x);
            return product::backward(dy, &self.weight);
        }
        if x.kind() == Kind::Float {
            let _ = gradient.weight.shallow_clone().addmm_(&dy.tr(), x);
        } else {
            ops.accumulate(&gradient.weight, &dy.tr().mm(x));
        }
        dy.mm(&self.weight)
    }
}

pub(crate) struct Block {
    pub attention_norm: Tensor,
    pub qkv: Linear,
    /// For the query heads and for the key heads.
    pub qk_norm: Option<[Tensor; 2]>,
    pub out: Linear,
    pub mlp_norm: Tensor,
    pub gate_up: Linear,
    pub down: Linear,
}

pub struct Weights {
    /// Each bucket with its padding, and its length without.
    buckets: Vec<(Tensor, i64)>,
    named: Vec<(String, Tensor)>,
    pub(crate) embedding: Tensor,
    pub(crate) blocks: Vec<Block>,
    pub(crate) norm: Tensor,
    pub(crate) head: Linear,
}

impl Weights {
    /// Each bucket is padded so that it divides into `slices` equal parts.
    pub fn zeros(architecture: &Architecture, compute: Compute, slices: usize) -> Self {
        let (mut buckets, mut named, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        for parameters in architecture.buckets() {
            let len: i64 = parameters.iter().map(|(_, shape)| shape.iter().product::<i64>()).sum();
            // Slices also start on a cache line.
            let bucket = Tensor::zeros([(len as usize).next_multiple_of(32 * slices) as i64], compute.options());
            let mut start = 0;
            for (name, shape) in parameters {
                let size = shape.iter().product();
                named.push((name.clone(), bucket.narrow(0, start, size).view(&*shape)));
                places.insert(name, (buckets.len(), start..start + size, shape));
                start += size;
            }
            buckets.push((bucket, len));
        }

        // One view of the parameters from `first` to `last`, stacked along their first dimension.
        let stacked = |first: &str, last: &str| {
            let ((bucket, first, shape), (_, last, _)) = (places.get(first)?, places.get(last)?);
            let flat = buckets[*bucket].0.narrow(0, first.start, last.end - first.start);
            Some(flat.view(&*[&[-1], &shape[1..]].concat()))
        };
        let weight = |name: &str| stacked(&format!("{name}.weight"), &format!("{name}.weight"));
        let linear = |first: &str, last: &str| {
            let part = |part: &str| stacked(&format!("{first}.{part}"), &format!("{last}.{part}"));
            Some(Linear { weight: part("weight")?, bias: part("bias"), packed: None })
        };
        let block = |layer: usize| {
            let at = |name: &str| format!("model.layers.{layer}.{name}");
            Some(Block {
                attention_norm: weight(&at("input_layernorm"))?,
                qkv: linear(&at("self_attn.q_proj"), &at("self_attn.v_proj"))?,
                qk_norm: weight(&at("self_attn.q_norm")).zip(weight(&at("self_attn.k_norm"))).map(Into::into),
                out: linear(&at("self_attn.o_proj"), &at("self_attn.o_proj"))?,
                mlp_norm: weight(&at("post_attention_layernorm"))?,
                gate_up: linear(&at("mlp.gate_proj"), &at("mlp.up_proj"))?,
                down: linear(&at("mlp.down_proj"), &at("mlp.down_proj"))?,
            })
        };
        let head = if architecture.tied { "model.embed_tokens" } else { "lm_head" };
        const LISTED: &str = "the architecture lists every parameter";
        Self {
            embedding: weight("model.embed_tokens").expect(LISTED),
            blocks: (0..architecture.layers).map(|layer| block(layer).expect(LISTED)).collect(),
            norm: weight("model.norm").expect(LISTED),
            head: linear(head, head).expect(LISTED),
            buckets,
            named,
        }
    }

    pub fn load(source: &Source, compute: Compute, slices: usize) -> Result<Self> {
        let mut weights = Self::zeros(&source.architecture, compute, slices);
        for ((_, parameter), (kind, bytes)) in weights.named.iter_mut().zip(source.tensors()?) {
            let stored = Tensor::empty(parameter.size(), (kind, Device::Cpu));
            bridge::copy_in(&stored, bytes);
            parameter.copy_(&stored);
        }
        Ok(weights)
    }

    /// The starting point of an untrained model, as transformers draws it.
    pub fn randomize(&mut self, seed: u64) {
        tch::manual_seed(seed as i64);
        for (name, parameter) in &mut self.named {
            let _ = match name {
                _ if name.ends_with("norm.weight") => parameter.fill_(1.0),
                _ if name.ends_with(".bias") => parameter.zero_(),
                _ => parameter.normal_(0.0, 0.02),
            };
        }
    }

    /// The flat buckets, padding included: the embedding's, each block's, then the output's.
    pub fn buckets(&self) -> impl DoubleEndedIterator<Item = &Tensor> {
        self.buckets.iter().map(|(bucket, _)| bucket)
    }

    /// Each parameter, by its name in transformers.
    pub fn named(&self) -> &[(String, Tensor)] {
        &self.named
    }

    pub fn byte_len(&self) -> usize {
        self.buckets.iter().map(|(_, len)| *len as usize).sum::<usize>() * self.embedding.kind().elt_size_in_bytes()
    }

    /// The buckets end to end, without padding, so that the bytes do not depend on the number of learners.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.byte_len()];
        self.unpadded().for_each(|(bucket, range)| bridge::copy_out(&bucket, &mut bytes[range]));
        bytes
    }

    /// Takes on the values from [`Self::to_bytes`], in place.
    pub fn set_bytes(&mut self, bytes: &[u8]) {
        self.unpadded().for_each(|(bucket, range)| bridge::copy_in(&bucket, &bytes[range]));
    }

    /// Speeds up decoding where the CPU has a kernel for it, by rearranging the matrices in place. They are then
    /// good for nothing else. Call it once, and once more each time that all the weights have been set again.
    pub fn prepack(&mut self) {
        let blocks = self.blocks.iter_mut().flat_map(|b| [&mut b.qkv, &mut b.out, &mut b.gate_up, &mut b.down]);
        for linear in blocks.chain([&mut self.head]).filter(|linear| product::suits(&linear.weight)) {
            linear.packed = None;
            // A tied embedding is still looked up by row.
            let tied = linear.weight.data_ptr() == self.embedding.data_ptr();
            linear.packed =
                Some(if tied { product::pack(&linear.weight.copy()) } else { product::pack(&linear.weight) });
        }
    }

    fn unpadded(&self) -> impl Iterator<Item = (Tensor, std::ops::Range<usize>)> {
        self.buckets.iter().scan(0, |end, (bucket, len)| {
            let start = *end;
            *end += *len as usize * bucket.kind().elt_size_in_bytes();
            Some((bucket.narrow(0, 0, *len), start..*end))
        })
    }
}
