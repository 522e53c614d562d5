//! A vision tower's forward pass, in libtorch calls. It is frozen, and so has no other.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use stagger_common::{Image, pulse};
use stagger_task::vision::{Filter, Processing, pixels};
use tch::{Device, Kind, Tensor};

use crate::architecture::spec::numbers;
use crate::architecture::tower::{BlockNames, TowerKind, TowerSpec};
use crate::ops::Angles;
use crate::{Compute, copy_in};

pub struct Tower {
    spec: TowerSpec,
    processing: Processing,
    compute: Compute,
    tensors: HashMap<String, Tensor>,
}

impl Tower {
    /// `values` are the spec's tensors end to end, in fp32.
    pub fn new(spec: &TowerSpec, processing: Processing, compute: Compute, values: &[u8]) -> Result<Self> {
        // On most processors libtorch is far slower in bf16.
        let compute = if compute.device == Device::Cpu { Compute { kind: Kind::Float, ..compute } } else { compute };
        let (named, mut rest) = (spec.tensors(), values);
        ensure!(values.len() as i64 == 4 * numbers(&named), "the vision tower has {} bytes", values.len());
        let take = |(name, shape): (String, Vec<i64>)| {
            let tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
            copy_in(&tensor, rest.split_off(..4 * tensor.numel()).expect("the length was checked"));
            (name, tensor.to_kind(compute.kind).to_device(compute.device))
        };
        Ok(Self { spec: spec.clone(), processing, compute, tensors: named.into_iter().map(take).collect() })
    }

    /// What stands in the text model for the embeddings of the image's tokens, `[tokens, hidden]`.
    pub fn forward(&self, image: &Image) -> Result<Tensor> {
        let grid = [image.rows, image.columns].map(i64::from);
        match self.spec.kind {
            TowerKind::Siglip { tokens_a_side } => {
                ensure!(
                    grid == [tokens_a_side; 2],
                    "two models of this run make different numbers of tokens of an image"
                );
                self.siglip(image, tokens_a_side)
            }
            TowerKind::Qwen { merge, theta, .. } => self.qwen(image, grid, merge, theta),
        }
    }

    fn siglip(&self, image: &Image, tokens_a_side: i64) -> Result<Tensor> {
        let TowerSpec { side, width, eps, .. } = self.spec;
        let embedded = self.linear("vision_tower.embeddings.patch_embedding", &self.patches(image, [side; 2])?);
        let stream = self.blocks(embedded + &self.tensors["vision_tower.embeddings.position_embedding.weight"], None);
        let square = self.norm("vision_tower.post_layernorm", &stream).tr().reshape([width, side, side]);
        let pool = side / tokens_a_side;
        let tokens = square.avg_pool2d(pool, pool, 0, false, true, None).flatten(1, 2).tr().to_kind(Kind::Float);
        let weight = self.tensors["multi_modal_projector.mm_soft_emb_norm.weight"].to_kind(Kind::Float) + 1.0;
        let normed = tokens.rms_norm([width], Some(weight), eps).to_kind(self.compute.kind);
        Ok(normed.mm(&self.tensors["multi_modal_projector.mm_input_projection_weight"]))
    }

    fn qwen(&self, image: &Image, [rows, columns]: [i64; 2], merge: i64, theta: f64) -> Result<Tensor> {
        let TowerSpec { side, width, .. } = self.spec;
        let patches = [rows * merge, columns * merge];
        // An image is a video whose frames are all alike.
        let weight = self.tensors["visual.patch_embed.proj.weight"].sum_dim_intlist(2, false, None).flatten(1, 3);
        let embedded =
            self.patches(image, patches)?.linear(&weight, Some(&self.tensors["visual.patch_embed.proj.bias"]));
        let learned = self.tensors["visual.pos_embed.weight"].to_kind(Kind::Float).tr().reshape([1, width, side, side]);
        let positions = learned.upsample_bilinear2d(patches, true, None, None).reshape([width, -1]).tr();
        let stream = self.blocks(embedded + positions.to_kind(self.compute.kind), Some(self.angles(patches, theta)));
        let by_token = self.norm("visual.merger.norm", &stream).reshape([rows, merge, columns, merge, width]);
        let joined = by_token.transpose(1, 2).reshape([rows * columns, -1]);
        Ok(self.linear("visual.merger.linear_fc2", &self.linear("visual.merger.linear_fc1", &joined).gelu("none")))
    }

    /// `[patches, 3 * pixels of one]`, row by row. libtorch resizes the bytes, as it does for transformers' processors.
    fn patches(&self, image: &Image, [rows, columns]: [i64; 2]) -> Result<Tensor> {
        let (decoded, patch) = (pixels::decode(&image.file)?, self.spec.patch);
        let shape = [1, decoded.height().into(), decoded.width().into(), 3i64];
        let whole = Tensor::from_slice(decoded.as_raw()).view(shape).permute([0, 3, 1, 2]);
        let size = [rows * patch, columns * patch];
        let resized = match self.processing.filter {
            Filter::Bilinear => whole.internal_upsample_bilinear2d_aa(size, false, None, None),
            Filter::Bicubic => whole.internal_upsample_bicubic2d_aa(size, false, None, None),
        };
        let [mean, deviation] = [self.processing.mean, self.processing.deviation];
        let [mean, deviation] = [mean, deviation].map(|channels| Tensor::from_slice(&channels).view([3, 1, 1]));
        let values = ((resized.to_kind(Kind::Float) - mean) / deviation).reshape([3, rows, patch, columns, patch]);
        let patches = values.permute([1, 3, 0, 2, 4]).reshape([rows * columns, -1]);
        Ok(patches.to_kind(self.compute.kind).to_device(self.compute.device))
    }

    /// Half of a head's pairs turn by the patch's row, and half by its column.
    fn angles(&self, [rows, columns]: [i64; 2], theta: f64) -> Angles {
        let (pairs, options) = (self.spec.width / self.spec.heads / 4, (Kind::Float, self.compute.device));
        let speeds = Tensor::pow_scalar(theta, &(Tensor::arange(pairs, options) / pairs as f64)).reciprocal();
        let by_row = Tensor::arange(rows, options).outer(&speeds).repeat_interleave_self_int(columns, 0, None);
        let by_column = Tensor::arange(columns, options).outer(&speeds).repeat([rows, 1]);
        let angles = Tensor::cat(&[by_row, by_column], 1);
        Angles { cos: angles.cos(), sin: angles.sin() }
    }

    /// `stream` is `[patches, width]`.
    fn blocks(&self, mut stream: Tensor, angles: Option<Angles>) -> Tensor {
        let turned = |heads: Tensor| {
            let Some(Angles { cos, sin }) = &angles else { return heads };
            let halves = heads.to_kind(Kind::Float).chunk(2, -1);
            let (a, b) = (&halves[0], &halves[1]);
            Tensor::cat(&[a * cos - b * sin, b * cos + a * sin], -1).to_kind(heads.kind())
        };
        for BlockNames { norms, qkv, out, mlp } in (0..self.spec.depth).map(|index| self.spec.block(index)) {
            pulse::beat();
            let normed = self.norm(&norms[0], &stream);
            let all = Tensor::cat(&Vec::from_iter(qkv.iter().map(|module| self.linear(module, &normed))), 1);
            let [q, k, v] = [0, 1, 2]
                .map(|part| all.unflatten(1, [3, self.spec.heads, -1]).select(1, part).transpose(0, 1).unsqueeze(0));
            let attended = Tensor::scaled_dot_product_attention(
                &turned(q),
                &turned(k),
                &v,
                None::<Tensor>,
                0.0,
                false,
                None,
                false,
            );
            stream += self.linear(&out, &attended.squeeze_dim(0).transpose(0, 1).flatten(1, 2));
            stream += self.linear(&mlp[1], &self.linear(&mlp[0], &self.norm(&norms[1], &stream)).gelu("tanh"));
        }
        stream
    }

    fn weight_and_bias(&self, module: &str) -> [&Tensor; 2] {
        ["weight", "bias"].map(|part| &self.tensors[&format!("{module}.{part}")])
    }

    fn linear(&self, module: &str, x: &Tensor) -> Tensor {
        let [weight, bias] = self.weight_and_bias(module);
        x.linear(&weight.flatten(1, -1), Some(bias))
    }

    fn norm(&self, module: &str, x: &Tensor) -> Tensor {
        let [weight, bias] = self.weight_and_bias(module);
        x.layer_norm(weight.size(), Some(weight), Some(bias), self.spec.eps, false)
    }
}
