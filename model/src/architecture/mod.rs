//! A decoder as data: its widths, and each block's layers. A [family](crate::family) makes one from a `config.json`.

pub mod config_file;
pub mod rope;
pub mod share;
pub mod spec;
pub mod tower;

use std::sync::Arc;

use rope::Rope;
use share::Cuts;
use spec::{BlockInputsSpec, DeltaShape, Heads, LayerSpec, Layout, Scales, Stack};
use tower::{TowerKind, TowerSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub vocabulary: i64,
    pub hidden: i64,
    pub intermediate: i64,
    pub layers: usize,
    pub heads: i64,
    pub kv_heads: i64,
    /// The largest, where layers differ.
    pub head_size: i64,
    /// The most tokens in a prompt and its completion together.
    pub context: usize,
    pub norm_eps: f64,
    /// The weight that a mixture's config gives its routers' balancing loss.
    pub balancing: f64,
    /// The output layer shares the embedding's weights.
    pub tied: bool,
    /// The output is one number, as for a critic or a reward model, instead of logits.
    pub scorer: bool,
    /// The token whose row of the embedding learns nothing from being looked up, as under PyTorch's `padding_idx`.
    pub(crate) padding: Option<i64>,
    pub(crate) blocks: Vec<Vec<LayerSpec>>,
    pub(crate) block_inputs: Option<BlockInputsSpec>,
    pub(crate) tower: Option<TowerSpec>,
    pub(crate) scales: Scales,
    /// How the name of its classifier starts in transformers.
    pub(crate) class: &'static str,
    /// The checkpoint has other towers too, and its config keeps this model's under `text_config`.
    pub(crate) is_nested: bool,
    /// If these are only the layers' slices that one rank of a server holds.
    pub(crate) cuts: Option<Arc<Cuts>>,
}

impl Architecture {
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Vec<LayerSpec>> {
        self.blocks.iter()
    }

    /// Every layer of every block.
    pub(crate) fn specs(&self) -> impl Iterator<Item = &LayerSpec> {
        self.blocks().flatten()
    }

    /// Each distinct way in which layers turn their heads.
    pub(crate) fn ropes(&self) -> Vec<&Rope> {
        let mut ropes = Vec::new();
        for attention in self.specs().filter_map(LayerSpec::attention) {
            if !ropes.contains(&&attention.rope) {
                ropes.push(&attention.rope);
            }
        }
        ropes
    }

    /// That of every layer of linear attention, if there are any.
    pub(crate) fn delta_shape(&self) -> Option<DeltaShape> {
        self.specs().find_map(LayerSpec::linear_attention).map(|spec| spec.shape)
    }

    /// Under LongRoPE, the longest sequence that takes its short factors.
    pub fn short_context(&self) -> Option<usize> {
        self.ropes().iter().find_map(|rope| Some(rope.long.as_ref()?.0))
    }

    /// How many experts a token goes through, in all layers together.
    pub fn experts_per_token(&self) -> usize {
        self.specs().filter_map(LayerSpec::experts).map(|experts| experts.active as usize).sum()
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.specs().filter_map(LayerSpec::experts).flat_map(|experts| [&experts.gate_up, &experts.down])
    }

    /// How many layers have experts, if any do, and how many each has.
    pub fn expert_counts(&self) -> Option<(i64, i64)> {
        let layers = || self.specs().filter_map(LayerSpec::experts);
        layers().next().map(|first| (layers().count() as i64, first.down.shape[0]))
    }

    /// With the usual scale, and no window.
    pub(crate) fn attention_heads(&self) -> Heads {
        let scale = (self.head_size as f64).sqrt().recip();
        Heads { queries: self.heads, keys: self.kv_heads, size: self.head_size, scale, window: None }
    }

    /// The numbers that the KV cache holds for one token, while it is within every window.
    pub fn cached_per_token(&self) -> usize {
        self.specs().filter_map(LayerSpec::attention).map(|spec| spec.cached_width() as usize).sum()
    }

    /// Those of its vision tower, which is frozen.
    pub fn tower_parameters(&self) -> u64 {
        self.tower.as_ref().map_or(0, |tower| spec::numbers(&tower.tensors()) as u64)
    }

    /// Whether an image's tokens all see each other, so that one pass must take them all.
    pub fn sees_images_whole(&self) -> bool {
        self.tower.as_ref().is_some_and(|tower| matches!(tower.kind, TowerKind::Siglip { .. }))
    }

    /// If an image's tokens have a row and a column, how many pairs turn by each of the three axes.
    pub(crate) fn rope_sections(&self) -> Option<[usize; 3]> {
        if let TowerKind::Qwen { sections, .. } = self.tower.as_ref()?.kind { Some(sections) } else { None }
    }

    pub fn parameters(&self) -> u64 {
        self.buckets().iter().map(|bucket| spec::numbers(bucket) as u64).sum()
    }

    /// Each parameter's name in transformers and its shape, in the order stored: a bucket for the embedding, one
    /// for each block, and one for the output. Parameters that are multiplied as one lie next to each other.
    pub(crate) fn buckets(&self) -> Layout {
        let (vocabulary, hidden) = (self.own_tokens().end - self.own_tokens().start, self.hidden);
        let blocks = self.blocks().map(|block| spec::tensors(block, hidden));
        let mut embedding = vec![("model.embed_tokens.weight".into(), vec![vocabulary, hidden])];
        if let Some(BlockInputsSpec { table, projection, norm, width }) = &self.block_inputs {
            let [all_blocks, _] = projection.shape();
            embedding.push((format!("{table}.weight"), vec![vocabulary, all_blocks]));
            embedding.push((format!("{}.weight", projection.parts[0].0), vec![all_blocks, hidden]));
            embedding.push((format!("{norm}.weight"), vec![*width]));
        }
        let mut output = vec![("model.norm.weight".into(), vec![hidden])];
        if self.scorer {
            output.push(("score.weight".into(), vec![1, hidden]));
        } else if !self.tied {
            output.push(("lm_head.weight".into(), vec![vocabulary, hidden]));
        }
        [embedding].into_iter().chain(blocks).chain([output]).collect()
    }
}
