//! Top-k and top-p sampling.

use stagger_model::Draw;
use tch::{Kind, Tensor};

/// Far enough below any logit to have no mass at any temperature, yet finite, so that entropies are.
const EXCLUDED: f64 = -1e9;

#[derive(Clone, Copy, Debug)]
pub struct Nucleus {
    pub top_k: usize,
    pub top_p: f64,
}

impl Nucleus {
    /// Keeps the `top_k` likeliest of `logits` `[lanes, vocabulary]`, then the fewest of those that hold `top_p` of
    /// their mass, as transformers does.
    pub(crate) fn cut(self, logits: &Tensor, draws: &[Draw]) -> Tensor {
        let temperatures: Vec<f32> = draws.iter().map(|draw| draw.temperature.max(1e-6)).collect();
        let (best, tokens) = logits.topk(self.top_k.min(logits.size()[1] as usize) as i64, 1, true, true);
        let temperatures = Tensor::from_slice(&temperatures).to_device(logits.device()).unsqueeze(1);
        let masses = (&best / temperatures).softmax(1, Kind::Float);
        let beyond = (masses.cumsum(1, Kind::Float) - masses).ge(self.top_p);
        logits.full_like(EXCLUDED).scatter(1, &tokens, &best.masked_fill(&beyond, EXCLUDED))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_p_counts_the_mass_that_top_k_leaves() {
        let logits = Tensor::from_slice(&[0.15_f32, 0.5, 0.05, 0.3]).log().unsqueeze(0);
        for (top_k, top_p, temperature, kept) in [
            (3, 1.0, 1.0, [1, 1, 0, 1]),
            (9, 0.6, 1.0, [0, 1, 0, 1]),
            (2, 0.6, 1.0, [0, 1, 0, 0]),
            (9, 0.6, 0.5, [0, 1, 0, 0]),
        ] {
            let cut = Nucleus { top_k, top_p }.cut(&logits, &[Draw { temperature, uniform: 0.0 }]);
            assert_eq!(Vec::<i64>::try_from(cut.eq_tensor(&logits).view(-1)).unwrap(), kept);
        }
    }
}
