//! What one rank of a server holds: a narrower model, and where each of its tensors lies in the whole model's.
//!
//! A layer's first product is divided by its outputs and its last by its inputs, so the ranks' results add up to the
//! layer's. Each rank has some columns of every expert, which keeps the ranks equally busy whatever the router does.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use stagger_common::weights::{Region, Selection};
use tch::Tensor;

use super::Architecture;
use super::spec::{
    AttentionSpec, ExpertsSpec, KeySource, KindSpec, Layout, LinearAttentionSpec, MlpSpec, OwnColumns, Projection,
    Stack,
};
use crate::files::names::{EMBEDDING, HEAD};
use crate::ops::quantized::GROUP;
use crate::weights::lora::halves_of;

/// One of so many ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub rank: usize,
    pub ranks: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Cuts {
    whole: Architecture,
    share: Share,
    /// Any other tensor is whole on this rank, or not there at all.
    by_name: HashMap<String, Cut>,
}

/// Some indices of one dimension, in order.
#[derive(Clone, Debug, PartialEq)]
struct Cut {
    dimension: usize,
    ranges: Vec<Range<i64>>,
}

/// A rank's heads, of which several query or value heads share each key head.
struct OwnHeads {
    keys: Range<i64>,
    queries: Range<i64>,
    is_first_with_keys: bool,
    is_spare: bool,
}

fn len(range: &Range<i64>) -> i64 {
    range.end - range.start
}

fn scaled(range: &Range<i64>, size: i64, offset: i64) -> Range<i64> {
    offset + range.start * size..offset + range.end * size
}

impl Share {
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };

    /// Of so many things. No rank has more than the first.
    pub(crate) fn of(self, count: i64) -> Range<i64> {
        let start = |rank: usize| (rank * count as usize).div_ceil(self.ranks) as i64;
        start(self.rank)..start(self.rank + 1)
    }

    /// In whole groups if there are enough, so that a rank's weights are rounded as the whole model's are.
    fn of_width(self, width: i64) -> Result<Range<i64>> {
        let ranks = self.ranks as i64;
        ensure!(width >= ranks, "a layer of width {width} cannot be divided among {ranks}; lower `--gpus-per-rollout`");
        let unit = if width % GROUP == 0 && width / GROUP >= ranks { GROUP } else { 1 };
        Ok(scaled(&self.of(width / unit), unit, 0))
    }

    /// With fewer key heads than ranks, several ranks copy one, and divide the heads that share it.
    fn of_heads(self, queries: i64, keys: i64) -> OwnHeads {
        let (sharing, rank, ranks) = (queries / keys, self.rank as i64, self.ranks as i64);
        if keys >= ranks {
            let keys = self.of(keys);
            return OwnHeads { queries: scaled(&keys, sharing, 0), keys, is_first_with_keys: true, is_spare: false };
        }
        let first_rank = |key: i64| key * ranks / keys;
        let key = (0..keys).rfind(|key| first_rank(*key) <= rank).expect("the first key has rank 0");
        let among =
            Self { rank: (rank - first_rank(key)) as usize, ranks: (first_rank(key + 1) - first_rank(key)) as usize };
        let own = among.of(sharing);
        let is_spare = own.is_empty();
        let queries = scaled(&if is_spare { 0..1 } else { own }, 1, key * sharing);
        OwnHeads { keys: key..key + 1, queries, is_first_with_keys: among.rank == 0, is_spare }
    }
}

impl Architecture {
    /// Its vocabulary stays the whole model's, since every rank gets all the logits.
    pub fn share(&self, share: Share) -> Result<Self> {
        let mut own = self.clone();
        if share.ranks == 1 {
            return Ok(own);
        }
        let mut cuts = Cuts { whole: self.clone(), share, by_name: HashMap::new() };
        ensure!(self.vocabulary >= share.ranks as i64, "there are more ranks than tokens; lower `--gpus-per-rollout`");
        [EMBEDDING, HEAD].into_iter().for_each(|name| cuts.add(name, 0, [share.of(self.vocabulary)]));
        if let Some(inputs) = &self.block_inputs {
            cuts.add(&format!("{}.weight", inputs.table), 0, [share.of(self.vocabulary)]);
        }
        for layer in own.blocks.iter_mut().flatten() {
            layer.is_spare = match &mut layer.kind {
                KindSpec::Attention(spec) => cuts.attention(spec),
                KindSpec::LinearAttention(spec) => cuts.linear_attention(spec),
                KindSpec::Mlp(spec) => cuts.mlp(spec).map(|()| false)?,
                // Branches with norms of their own add up the ranks' parts before those, so every rank has the whole result.
                KindSpec::Experts(spec) => {
                    cuts.experts(spec).map(|()| spec.branch_norms().is_some() && share.rank > 0)?
                }
                // It is too small to be worth dividing.
                KindSpec::BlockInput(_) => share.rank > 0,
            };
        }
        Ok(Self { cuts: Some(Arc::new(cuts)), ..own })
    }

    /// The model that this is, or is a share of.
    pub(crate) fn whole(&self) -> &Self {
        self.cuts.as_ref().map_or(self, |cuts| &cuts.whole)
    }

    /// Those that have a row in its embedding and in its output layer.
    pub(crate) fn own_tokens(&self) -> Range<i64> {
        self.cuts.as_ref().map_or(0..self.vocabulary, |cuts| cuts.share.of(self.vocabulary))
    }

    /// Its part of one of the whole model's tensors.
    pub(crate) fn cut(&self, name: &str, whole: Tensor) -> Tensor {
        let Some(Cut { dimension, ranges }) = self.cut_of(name) else { return whole };
        let parts = ranges.iter().map(|range| whole.slice(*dimension as i64, range.start, range.end, 1));
        Tensor::cat(&Vec::from_iter(parts), *dimension as i64)
    }

    fn cut_of(&self, name: &str) -> Option<&Cut> {
        self.cuts.as_ref()?.by_name.get(name)
    }

    /// Where the tensors of its `own` layout lie among those of the `whole` one, end to end, at so many bytes a number.
    pub(crate) fn selection(&self, own: &Layout, whole: &Layout, value_bytes: usize) -> Selection {
        let (mut selection, mut own, mut start) = (Selection::default(), own.iter().flatten().peekable(), 0);
        for (name, shape) in whole.iter().flatten() {
            let bytes_from = |dimension: usize| value_bytes * shape[dimension..].iter().product::<i64>() as usize;
            let bytes = start..start + bytes_from(0);
            start = bytes.end;
            if own.next_if(|(own, _)| own == name).is_none() {
                continue;
            }
            let Some(Cut { dimension, ranges }) = self.cut_of(name) else {
                selection.push(Region::of(bytes));
                continue;
            };
            let (step, each) = (bytes_from(*dimension), bytes_from(dimension + 1));
            let region = |first: usize, range: &Range<i64>, count: usize| Region {
                start: first + range.start as usize * each,
                length: len(range) as usize * each,
                step,
                count,
            };
            if let [only] = &ranges[..] {
                selection.push(region(bytes.start, only, bytes.len() / step));
            } else {
                bytes
                    .step_by(step)
                    .for_each(|first| ranges.iter().for_each(|own| selection.push(region(first, own, 1))));
            }
        }
        selection
    }
}

impl Cuts {
    fn add(&mut self, name: &str, dimension: usize, ranges: impl IntoIterator<Item = Range<i64>>) {
        self.by_name.insert(name.into(), Cut { dimension, ranges: ranges.into_iter().collect() });
    }

    /// Leaves each of its modules these of its outputs. Where there is only one module, it has them all.
    fn outputs(&mut self, projection: &mut Projection, each: &[&[Range<i64>]]) {
        for ((module, outputs), ranges) in projection.parts.iter_mut().zip(each) {
            *outputs = ranges.iter().map(len).sum();
            let [_, up] = halves_of(module);
            for name in [format!("{module}.weight"), format!("{module}.bias"), up] {
                self.add(&name, 0, ranges.to_vec());
            }
        }
    }

    /// The bias is added once, by the first rank.
    fn inputs(&mut self, projection: &mut Projection, inputs: Range<i64>) {
        projection.inputs = len(&inputs);
        projection.bias &= self.share.rank == 0;
        for (module, _) in &projection.parts {
            let [down, _] = halves_of(module);
            [format!("{module}.weight"), down].iter().for_each(|name| self.add(name, 1, [inputs.clone()]));
        }
    }

    /// Returns whether the layer is spare.
    fn attention(&mut self, spec: &mut AttentionSpec) -> bool {
        let (all, size) = (spec.heads, spec.heads.size);
        let OwnHeads { queries, keys, is_first_with_keys, is_spare } = self.share.of_heads(all.queries, all.keys);
        (spec.heads.queries, spec.heads.keys) = (len(&queries), len(&keys));
        let with_gates = scaled(&queries, if spec.is_gated { 2 * size } else { size }, 0);
        let of_keys = |offset: i64| scaled(&keys, size, offset);
        if spec.qkv.parts.len() == 1 && spec.keys == KeySource::Projected {
            let [keys, values] = [0, all.key_width()].map(|offset| of_keys(all.query_width() + offset));
            self.outputs(&mut spec.qkv, &[&[with_gates, keys, values]]);
        } else {
            self.outputs(&mut spec.qkv, &[&[with_gates], &[of_keys(0)], &[of_keys(0)]]);
        }
        self.inputs(&mut spec.out, scaled(&queries, size, 0));
        spec.sinks.iter().for_each(|name| self.add(name, 0, [queries.clone()]));
        if let Some(norms) = spec.qk_norms.as_mut().filter(|norms| !norms.by_head) {
            let (queries, keys) = (scaled(&queries, size, 0), of_keys(all.query_width()));
            norms.among_ranks =
                Some(OwnColumns { all, queries, keys, is_first_with_queries: !is_spare, is_first_with_keys });
        }
        is_spare
    }

    fn linear_attention(&mut self, spec: &mut LinearAttentionSpec) -> bool {
        let all = spec.shape;
        let OwnHeads { queries: heads, keys, is_spare, .. } = self.share.of_heads(all.value_heads, all.key_heads);
        (spec.shape.value_heads, spec.shape.key_heads) = (len(&heads), len(&keys));
        let (key_width, values) = (all.key_heads * all.key_size, |offset: i64| scaled(&heads, all.value_size, offset));
        let convolved = [scaled(&keys, all.key_size, 0), scaled(&keys, all.key_size, key_width), values(2 * key_width)];
        let of_heads = [heads.clone()];
        self.outputs(&mut spec.inputs, &[&convolved, &[values(0)], &of_heads, &of_heads]);
        self.inputs(&mut spec.out, values(0));
        for ((name, shape), ranges) in spec.vectors.iter_mut().zip([&convolved[..], &of_heads, &of_heads]) {
            shape[0] = ranges.iter().map(len).sum();
            self.add(name, 0, ranges.to_vec());
        }
        is_spare
    }

    fn mlp(&mut self, spec: &mut MlpSpec) -> Result<()> {
        let width = spec.down.inputs;
        let own = self.share.of_width(width)?;
        let [gates, values] = [0, width].map(|offset| scaled(&own, 1, offset));
        if let [_] = &spec.gate_up.parts[..] {
            self.outputs(&mut spec.gate_up, &[&[gates, values]]);
        } else {
            self.outputs(&mut spec.gate_up, &[std::slice::from_ref(&gates); 2]);
        }
        self.inputs(&mut spec.down, own);
        Ok(())
    }

    fn experts(&mut self, spec: &mut ExpertsSpec) -> Result<()> {
        let width = spec.down.shape[2];
        let own = self.share.of_width(width)?;
        let both = [own.clone(), scaled(&own, 1, width)];
        self.stack(&mut spec.gate_up, 1, &both);
        self.stack(&mut spec.down, 2, &[own]);
        spec.gate_up.bias.iter().for_each(|name| self.add(name, 1, both.clone()));
        spec.down.bias.take_if(|_| self.share.rank > 0);
        spec.shared.as_mut().map_or(Ok(()), |shared| self.mlp(&mut shared.mlp))
    }

    /// Along this `dimension` of its shape. A tensor that has only the gates, or only the values, takes the first range.
    fn stack(&mut self, stack: &mut Stack, dimension: usize, ranges: &[Range<i64>]) {
        for (name, shape) in &mut stack.tensors {
            let own = dimension + shape.len() - stack.shape.len();
            let ranges = if shape[own] == stack.shape[dimension] { ranges } else { &ranges[..1] };
            shape[own] = ranges.iter().map(len).sum();
            self.add(name, own, ranges.to_vec());
        }
        let [down, up] = halves_of(&stack.joined);
        self.add(if dimension == 1 { &up } else { &down }, dimension, ranges.to_vec());
        stack.shape[dimension] = ranges.iter().map(len).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_is_on_exactly_one_rank_with_its_own_key_and_the_first_rank_has_the_most() {
        for (queries, keys, ranks) in [(9, 3, 2), (9, 3, 4), (28, 4, 8), (40, 8, 3), (2, 1, 4), (15, 5, 7), (4, 4, 6)] {
            let all = Vec::from_iter((0..ranks).map(|rank| Share { rank, ranks }.of_heads(queries, keys)));
            let used = all.iter().filter(|own| !own.is_spare).flat_map(|own| own.queries.clone());
            assert!(used.eq(0..queries), "{queries} heads on {ranks} ranks");
            assert!(all.iter().filter(|own| own.is_first_with_keys).flat_map(|own| own.keys.clone()).eq(0..keys));
            for own in &all {
                assert!(own.queries.clone().all(|head| own.keys.contains(&(head / (queries / keys)))));
                assert!(len(&own.queries) % len(&own.keys) == 0 && len(&own.queries) <= len(&all[0].queries));
            }
        }
    }
}
