//! In which form each role keeps the matrices that it does not train.

use stagger_common::Config;
use stagger_common::config::{BasePrecision, SamplerPrecision, Staleness};
use tch::Kind;

use crate::Compute;
use crate::ops::{Form, Format, Products};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeping {
    /// In the buckets, with all other tensors.
    Plain,
    /// With all their digits, in the order in which a CPU's kernel reads them. That doubles the speed of decoding.
    Panels,
    Quantized(Format),
}

/// Routers, norms, biases and the embedding are always plain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Storage {
    pub blocks: Keeping,
    pub head: Keeping,
}

impl Keeping {
    /// The 32-bit words that matrices `[count, out, in]` take apart from the buckets.
    pub(crate) fn words(self, shape: [i64; 3], kind: Kind) -> i64 {
        match self {
            Self::Plain => 0,
            Self::Panels => shape[0] * Products::best().words([shape[1], shape[2]], kind),
            Self::Quantized(format) => format.for_shape(shape).words(shape).iter().sum(),
        }
    }
}

impl Storage {
    pub const PLAIN: Self = Self { blocks: Keeping::Plain, head: Keeping::Plain };

    /// A quantized base leaves the output layer as it is, since each token's probability comes straight from that. So does
    /// FP8, which would round that layer's inputs too.
    pub fn of_sampler(config: &Config, compute: Compute) -> Self {
        let exact =
            if Form::of(config.kernels, compute.device) == Form::Cpu { Keeping::Panels } else { Keeping::Plain };
        let in_blocks = |format| Self { blocks: Keeping::Quantized(format), head: exact };
        match (config.base_precision, config.rollout.precision) {
            (BasePrecision::Int4, _) => in_blocks(Format::Int4),
            (BasePrecision::Int8, _) => in_blocks(Format::Int8),
            (_, SamplerPrecision::Fp8) => in_blocks(Format::Fp8),
            (_, SamplerPrecision::Int8) => Self { head: Keeping::Quantized(Format::Int8), ..in_blocks(Format::Int8) },
            _ => Self { blocks: exact, head: exact },
        }
    }

    /// Of a learner's base under LoRA.
    pub fn of_learner(config: &Config, compute: Compute) -> Self {
        let of_sampler = Self::of_sampler(config, compute);
        match config.base_precision {
            _ if Self::is_shared(config, compute) => of_sampler,
            BasePrecision::Auto => Self::PLAIN,
            BasePrecision::Int8 | BasePrecision::Int4 => Self { head: Keeping::Plain, ..of_sampler },
        }
    }

    /// Whether the sampler reads the learner's own tensors: its base under LoRA, and otherwise all. That needs one process,
    /// one form, and no lease for weights that the learner has left behind.
    pub fn is_shared(config: &Config, compute: Compute) -> bool {
        let precision = config.rollout.precision;
        let is_alike = !matches!(precision, SamplerPrecision::Int8 | SamplerPrecision::Fp8)
            && compute.with(precision.unquantized()) == compute;
        let is_current = !config.deterministic || config.staleness == Staleness::Bounded(0);
        let can_be_trained = is_current && Self::of_sampler(config, compute) == Self::PLAIN;
        config.single_node && !config.algo.is_supervised() && is_alike && (config.lora_rank > 0 || can_be_trained)
    }
}
