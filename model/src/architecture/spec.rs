//! A block as data: its layers in order, their options, and their tensors' names in transformers. The buckets, the
//! weights, the cache and every pass are made from this.

use std::ops::Range;

use crate::architecture::rope::Rope;

/// A tensor's name and its shape.
pub type Named = (String, Vec<i64>);

/// The tensors in each bucket.
pub type Layout = Vec<Vec<Named>>;

/// A layer reads the residual stream, and adds its result to the stream.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    /// The modules that normalise its input and its result, where it has them.
    pub norm: Option<String>,
    pub result_norm: Option<String>,
    pub kind: KindSpec,
    /// One stored number, which multiplies the whole stream after this layer. It has no gradient.
    pub stream_factor: Option<String>,
    /// On a server of several ranks, this one only repeats another's work, and its result is dropped.
    pub is_spare: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum KindSpec {
    Attention(AttentionSpec),
    LinearAttention(LinearAttentionSpec),
    Mlp(MlpSpec),
    Experts(ExpertsSpec),
    BlockInput(BlockInputSpec),
}

/// Gates this block's part of a token's [second embedding](BlockInputsSpec) by the stream.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockInputSpec {
    pub block: i64,
    pub gate: Projection,
    pub out: Projection,
    pub activation: Activation,
}

/// A second embedding, which has a part for each block. A projection of the first is added to it.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockInputsSpec {
    pub table: String,
    pub projection: Projection,
    pub norm: String,
    /// Of each block's part.
    pub width: i64,
}

/// Where a layer of attention gets its keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeySource {
    Projected,
    /// Only keys are projected. Before their norm, they are the values too.
    KeysAsValues,
    /// From the attention of this earlier block. Only queries are projected.
    Borrowed(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: Heads,
    pub rope: Rope,
    pub qkv: Projection,
    pub out: Projection,
    pub qk_norms: Option<QkNorms>,
    pub keys: KeySource,
    /// Each head's values are normalised, with no weights.
    pub normalizes_values: bool,
    /// The index of its block, if later ones borrow its keys and values.
    pub lends_as: Option<usize>,
    /// Beside each query head, `qkv` gives as many gates for that head's result.
    pub is_gated: bool,
    /// The parameter with a score for each query head, which joins its softmax and has no value.
    pub sinks: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct QkNorms {
    pub queries: String,
    /// Borrowed keys have been through their own.
    pub keys: Option<String>,
    /// Each head is normalised by itself, and not all of a token's together.
    pub by_head: bool,
    /// If all are normalised together, and this rank has only some.
    pub among_ranks: Option<OwnColumns>,
}

/// Where one rank's queries and keys stand among all, as columns of the two side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnColumns {
    pub all: Heads,
    pub queries: Range<i64>,
    pub keys: Range<i64>,
    /// No earlier rank has the same.
    pub is_first_with_queries: bool,
    pub is_first_with_keys: bool,
}

/// Attention by the gated delta rule, which keeps a matrix for each head in place of keys and values.
#[derive(Clone, Debug, PartialEq)]
pub struct LinearAttentionSpec {
    pub shape: DeltaShape,
    /// To queries, keys and values, gates for the result, and each head's strength of writing and of decay.
    pub inputs: Projection,
    pub out: Projection,
    /// The convolution, the logarithm of each head's rate of decay, that decay's bias, and the result's norm.
    pub vectors: [Named; 4],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaShape {
    pub key_heads: i64,
    pub value_heads: i64,
    pub key_size: i64,
    pub value_size: i64,
    /// How many tokens the convolution spans.
    pub taps: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MlpSpec {
    pub gate_up: Projection,
    pub down: Projection,
    pub activation: Activation,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExpertsSpec {
    pub router: Projection,
    pub gate_up: Stack,
    pub down: Stack,
    pub activation: Activation,
    /// How many experts each token goes through.
    pub active: i64,
    /// Their weights add up to 1, and not to their share of the softmax over all experts.
    pub is_normalized: bool,
    /// The parameter with a factor for each expert's weight.
    pub factors: Option<String>,
    pub shared: Option<SharedExpertSpec>,
}

/// An MLP that every token goes through, besides its experts.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedExpertSpec {
    pub mlp: MlpSpec,
    pub joining: Joining,
}

/// How its result joins the experts'.
#[derive(Clone, Debug, PartialEq)]
pub enum Joining {
    /// The projection gives one number, whose sigmoid weighs the result.
    Gated(Projection),
    /// The MLP, the router and the experts each normalise the stream for themselves, and both results are normalised too.
    Normed(BranchNorms<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct BranchNorms<Weight> {
    pub before_mlp: Weight,
    pub after_mlp: Weight,
    pub before_router: Weight,
    pub before_experts: Weight,
    pub after_experts: Weight,
}

impl<Weight> BranchNorms<Weight> {
    pub fn all(&self) -> [&Weight; 5] {
        [&self.before_mlp, &self.after_mlp, &self.before_router, &self.before_experts, &self.after_experts]
    }
}

impl ExpertsSpec {
    pub fn shared_gate(&self) -> Option<&Projection> {
        if let Joining::Gated(gate) = &self.shared.as_ref()?.joining { Some(gate) } else { None }
    }

    pub fn branch_norms(&self) -> Option<&BranchNorms<String>> {
        if let Joining::Normed(norms) = &self.shared.as_ref()?.joining { Some(norms) } else { None }
    }
}

impl AttentionSpec {
    /// What it keeps in the cache for each token.
    pub fn cached_width(&self) -> i64 {
        if let KeySource::Borrowed(_) = self.keys { 0 } else { 2 * self.heads.key_width() }
    }
}

/// How a token's row of queries, keys and values divides, and how those attend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub queries: i64,
    /// There are as many value heads.
    pub keys: i64,
    pub size: i64,
    /// Multiplies each score.
    pub scale: f64,
    /// How many tokens a token sees, itself included, if not all.
    pub window: Option<i64>,
}

/// What opens an MLP's gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    /// As in gpt-oss: gates are cut off above `limit`, and values beyond it either way. Each value then gains 1.
    Clamped {
        slope: f64,
        limit: f64,
    },
}

impl Activation {
    /// Each is `x sigmoid(a x + b x^3)`. These are `a` and `b`.
    pub fn coefficients(self) -> (f64, f64) {
        let slope = (8.0 / std::f64::consts::PI).sqrt();
        match self {
            Self::Silu => (1.0, 0.0),
            Self::GeluTanh => (slope, slope * 0.044_715),
            Self::Clamped { slope, .. } => (slope, 0.0),
        }
    }

    /// The limit on gates and values, and what is then added to a value.
    pub fn bounds(self) -> (f64, f64) {
        if let Self::Clamped { limit, .. } = self { (limit, 1.0) } else { (f32::MAX.into(), 0.0) }
    }
}

/// The constant factors that some families put around their layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    pub embedding: f64,
    /// Of each layer's result.
    pub residual: f64,
    pub logits: f64,
    /// Each logit then becomes `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f64>,
    /// Added to the weights of each norm, which are then stored around 0.
    pub norm_offset: f64,
}

impl Scales {
    pub const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits: 1.0, logit_cap: None, norm_offset: 0.0 };
}

/// Modules that have one input, and are multiplied as one.
#[derive(Clone, Debug, PartialEq)]
pub struct Projection {
    /// Each one's name, and the width of its output.
    pub parts: Vec<(String, i64)>,
    pub inputs: i64,
    pub bias: bool,
}

/// Tensors of one size that lie end to end, and so make a matrix for each expert.
#[derive(Clone, Debug, PartialEq)]
pub struct Stack {
    /// The name of the one parameter into which transformers 5 joins them.
    pub joined: String,
    pub tensors: Vec<Named>,
    /// `[experts, out, in]`.
    pub shape: [i64; 3],
    /// The name of a tensor `[experts, out]`.
    pub bias: Option<String>,
    pub stored: Orientation,
}

/// How a checkpoint's tensor of experts differs from the one in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Orientation {
    /// It is `[experts, in, out]`.
    pub is_transposed: bool,
    /// Its outputs are a gate and a value in turn, and not all gates first.
    pub is_interleaved: bool,
}

impl Stack {
    /// One that is stored as it is held, and has no bias.
    pub fn plain(joined: String, tensors: Vec<Named>, shape: [i64; 3]) -> Self {
        Self { joined, tensors, shape, bias: None, stored: Orientation::default() }
    }
}

/// Each of a block's tensors. Checkpoints depend on this order: the matrices, the layers' norms, and then the vectors
/// within layers.
pub fn tensors(block: &[LayerSpec], hidden: i64) -> Vec<Named> {
    let weight = |module: &String, size: i64| (format!("{module}.weight"), vec![size]);
    let mut matrices = Vec::new();
    let mut norms = Vec::new();
    let mut vectors = Vec::new();
    for layer in block {
        for Projection { parts, inputs, bias } in layer.projections() {
            matrices
                .extend(parts.iter().map(|(module, outputs)| (format!("{module}.weight"), vec![*outputs, *inputs])));
            let biases = parts.iter().map(|(module, outputs)| (format!("{module}.bias"), vec![*outputs]));
            matrices.extend(biases.filter(|_| *bias));
        }
        norms.extend(layer.norm.iter().chain(&layer.result_norm).map(|module| weight(module, hidden)));
        match &layer.kind {
            KindSpec::Attention(AttentionSpec {
                heads,
                qk_norms: Some(QkNorms { queries, keys, by_head, among_ranks }),
                ..
            }) => {
                let heads = among_ranks.as_ref().map_or(*heads, |own| own.all);
                vectors.push(weight(queries, if *by_head { heads.size } else { heads.query_width() }));
                vectors.extend(
                    keys.iter().map(|keys| weight(keys, if *by_head { heads.size } else { heads.key_width() })),
                );
            }
            KindSpec::LinearAttention(spec) => vectors.extend(spec.vectors.clone()),
            KindSpec::Experts(spec) => {
                for Stack { tensors, shape, bias, .. } in [&spec.gate_up, &spec.down] {
                    matrices.extend(tensors.iter().cloned());
                    vectors.extend(bias.iter().map(|name| (name.clone(), shape[..2].to_vec())));
                }
                vectors.extend(spec.factors.iter().map(|name| (name.clone(), vec![spec.down.shape[0]])));
                let of_branches = spec.branch_norms().into_iter().flat_map(BranchNorms::all);
                norms.extend(of_branches.map(|name| (name.clone(), vec![hidden])));
            }
            KindSpec::Attention(_) | KindSpec::Mlp(_) | KindSpec::BlockInput(_) => {}
        }
        vectors.extend(layer.stream_factor.iter().map(|name| (name.clone(), vec![1])));
        vectors.extend(layer.attention().and_then(|spec| Some((spec.sinks.clone()?, vec![spec.heads.queries]))));
    }
    [matrices, norms, vectors].concat()
}

impl LayerSpec {
    pub fn new(norm: Option<String>, kind: KindSpec, result_norm: Option<String>) -> Self {
        Self { norm, result_norm, kind, stream_factor: None, is_spare: false }
    }

    pub fn projections(&self) -> Vec<&Projection> {
        let choosing = self.experts().into_iter().flat_map(|spec| [&spec.router].into_iter().chain(spec.shared_gate()));
        choosing.chain(self.wide_projections()).collect()
    }

    /// Those that may be quantized or get adapters, which are all but the few that weigh experts.
    pub fn wide_projections(&self) -> Vec<&Projection> {
        match &self.kind {
            KindSpec::Attention(spec) => vec![&spec.qkv, &spec.out],
            KindSpec::LinearAttention(spec) => vec![&spec.inputs, &spec.out],
            KindSpec::Mlp(spec) => vec![&spec.gate_up, &spec.down],
            KindSpec::BlockInput(spec) => vec![&spec.gate, &spec.out],
            KindSpec::Experts(spec) => spec.shared.iter().flat_map(|own| [&own.mlp.gate_up, &own.mlp.down]).collect(),
        }
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let KindSpec::Attention(spec) = &self.kind { Some(spec) } else { None }
    }

    pub fn linear_attention(&self) -> Option<&LinearAttentionSpec> {
        if let KindSpec::LinearAttention(spec) = &self.kind { Some(spec) } else { None }
    }

    pub fn experts(&self) -> Option<&ExpertsSpec> {
        if let KindSpec::Experts(spec) = &self.kind { Some(spec) } else { None }
    }
}

impl Heads {
    pub fn query_width(self) -> i64 {
        self.queries * self.size
    }

    /// Also that of the values.
    pub fn key_width(self) -> i64 {
        self.keys * self.size
    }
}

impl Projection {
    /// `[out, in]`.
    pub fn shape(&self) -> [i64; 2] {
        [self.parts.iter().map(|(_, outputs)| outputs).sum(), self.inputs]
    }
}

impl DeltaShape {
    /// Of a token's queries, keys and values, which go through the convolution.
    pub fn convolved_width(self) -> i64 {
        2 * self.key_heads * self.key_size + self.value_width()
    }

    /// Of one value head's queries, keys and values.
    pub fn head_width(self) -> i64 {
        2 * self.key_size + self.value_size
    }

    pub fn value_width(self) -> i64 {
        self.value_heads * self.value_size
    }
}

/// How many numbers these hold in all.
pub fn numbers(tensors: &[Named]) -> i64 {
    tensors.iter().map(|(_, shape)| shape.iter().product::<i64>()).sum()
}
