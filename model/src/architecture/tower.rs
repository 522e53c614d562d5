//! A vision tower as data. Both families' are plain transformers over an image's patches, and differ at their two ends.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::config_file::Keys;
use super::spec::Named;
use crate::CHUNK_IN_WINDOW;

#[derive(Clone, Debug, PartialEq)]
pub struct TowerSpec {
    pub kind: TowerKind,
    pub width: i64,
    pub inner: i64,
    pub heads: i64,
    pub depth: i64,
    /// The pixels on each side of a patch, and the patches on each side of the learned positions.
    pub patch: i64,
    pub side: i64,
    pub eps: f64,
    /// The text model's width.
    pub out: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TowerKind {
    /// Gemma 3's takes a square, and averages its patches down to so many tokens a side. In the text model, an image's
    /// tokens all see each other.
    Siglip { tokens_a_side: i64 },
    /// Qwen3.5's takes any size, as so many equal `frames`, and joins `merge` patches a side into a token. The text model
    /// turns some pairs by a token's row and some by its column, as many as `sections` says.
    Qwen { merge: i64, frames: i64, theta: f64, sections: [usize; 3] },
}

/// The modules of one block, each with a weight and a bias.
pub struct BlockNames {
    pub norms: [String; 2],
    /// One for all three, or one for each.
    pub qkv: Vec<String>,
    pub out: String,
    pub mlp: [String; 2],
}

impl TowerSpec {
    /// From the `whole` config and the `text` model's.
    pub(crate) fn read(whole: &Keys, text: &Keys) -> Result<Self> {
        let (own, out) = (whole.section("vision_config")?, text.size("hidden_size")?);
        let activation: Option<String> = own.get("hidden_act")?;
        ensure!(activation.is_none_or(|name| name == "gelu_pytorch_tanh"), "the tower has another activation");
        match whole.need::<String>("model_type")?.as_str() {
            "gemma3" => {
                let own = own.over(json!({
                    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
                    "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6,
                }));
                let tokens: usize = whole.get("mm_tokens_per_image")?.unwrap_or(256);
                ensure!(tokens <= CHUNK_IN_WINDOW, "an image has more tokens than a pass is sure to have room for");
                Ok(Self {
                    kind: TowerKind::Siglip { tokens_a_side: tokens.isqrt() as i64 },
                    width: own.size("hidden_size")?,
                    inner: own.size("intermediate_size")?,
                    heads: own.size("num_attention_heads")?,
                    depth: own.size("num_hidden_layers")?,
                    patch: own.size("patch_size")?,
                    side: own.size("image_size")? / own.size("patch_size")?,
                    eps: own.need("layer_norm_eps")?,
                    out,
                })
            }
            "qwen3_5" | "qwen3_5_moe" => {
                let own = own.over(json!({
                    "hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16,
                    "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
                }));
                let kind = TowerKind::Qwen {
                    merge: own.size("spatial_merge_size")?,
                    frames: own.size("temporal_patch_size")?,
                    theta: own.section("rope_parameters")?.get("rope_theta")?.unwrap_or(1e4),
                    sections: super::rope::Rope::settings(text)?.get("mrope_section")?.unwrap_or([11, 11, 10]),
                };
                Ok(Self {
                    kind,
                    width: own.size("hidden_size")?,
                    inner: own.size("intermediate_size")?,
                    heads: own.size("num_heads")?,
                    depth: own.size("depth")?,
                    patch: own.size("patch_size")?,
                    side: own.size("num_position_embeddings")?.isqrt(),
                    eps: 1e-6,
                    out,
                })
            }
            _ => bail!("this family has no tower"),
        }
    }

    pub fn block(&self, index: i64) -> BlockNames {
        let (stem, norm, qkv, out, mlp): (_, _, &[&str], _, _) = match self.kind {
            TowerKind::Siglip { .. } => (
                "vision_tower.encoder.layers",
                "layer_norm",
                &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                "self_attn.out_proj",
                "mlp.fc",
            ),
            TowerKind::Qwen { .. } => ("visual.blocks", "norm", &["attn.qkv"], "attn.proj", "mlp.linear_fc"),
        };
        let name = |module: &str| format!("{stem}.{index}.{module}");
        let both = |module: &str| [1, 2].map(|number| name(&format!("{module}{number}")));
        BlockNames { norms: both(norm), qkv: qkv.iter().map(|own| name(own)).collect(), out: name(out), mlp: both(mlp) }
    }

    /// Each one's name, less its leading `model.`, and its shape.
    pub fn tensors(&self) -> Vec<Named> {
        let Self { width, inner, patch, side, out, .. } = *self;
        let mut all = Vec::new();
        let mut module = |name: &str, shape: &[i64]| {
            all.extend([(format!("{name}.weight"), shape.to_vec()), (format!("{name}.bias"), vec![shape[0]])]);
        };
        for BlockNames { norms, qkv, out, mlp } in (0..self.depth).map(|index| self.block(index)) {
            norms.iter().for_each(|name| module(name, &[width]));
            qkv.iter().for_each(|name| module(name, &[3 * width / qkv.len() as i64, width]));
            module(&out, &[width, width]);
            module(&mlp[0], &[inner, width]);
            module(&mlp[1], &[width, inner]);
        }
        let others = match self.kind {
            TowerKind::Siglip { .. } => {
                module("vision_tower.embeddings.patch_embedding", &[width, 3, patch, patch]);
                module("vision_tower.post_layernorm", &[width]);
                vec![
                    ("vision_tower.embeddings.position_embedding.weight", vec![side * side, width]),
                    ("multi_modal_projector.mm_soft_emb_norm.weight", vec![width]),
                    ("multi_modal_projector.mm_input_projection_weight", vec![width, out]),
                ]
            }
            TowerKind::Qwen { merge, frames, .. } => {
                let joined = merge * merge * width;
                module("visual.patch_embed.proj", &[width, 3, frames, patch, patch]);
                module("visual.merger.norm", &[width]);
                module("visual.merger.linear_fc1", &[joined, joined]);
                module("visual.merger.linear_fc2", &[out, joined]);
                vec![("visual.pos_embed.weight", vec![side * side, width])]
            }
        };
        all.extend(others.into_iter().map(|(name, shape)| (name.into(), shape)));
        all
    }
}
