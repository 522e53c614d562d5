//! Causal attention with rotary positions, in which several query heads may share a key head.

use tch::Tensor;

use super::{Context, Pass};
use crate::Packed;
use crate::linear::{Linear, Parameter};
use crate::ops::{Attended, CacheWrite, HeadNorms, Heads, Qkv, Rotation, Saved};

pub struct Attention {
    pub heads: Heads,
    pub qkv: Linear,
    pub out: Linear,
    pub query_norm: Option<Parameter>,
    pub key_norm: Option<Parameter>,
}

pub struct Activations {
    /// The queries, keys and values as they were projected, where there are head norms to go back through.
    unnormed: Option<Tensor>,
    rotated: Tensor,
    attended: Attended,
}

impl Attention {
    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<CacheWrite>) -> (Tensor, Activations) {
        let Pass { ops, purpose, context, .. } = pass;
        let qkv = self.qkv.forward(ops, x, purpose);
        let rotated = ops.rotate(&qkv, self.rotation(pass), cache);
        let attended = match context {
            Context::Packed(packed) => ops.attend(&self.by_span(&rotated, packed), &packed.queries, &packed.keys),
            Context::Cached(lanes) => {
                let pool = cache.expect("a pass that reads the cache writes to it first").pool;
                Attended { output: ops.attend_cached(&rotated, self.heads, pool, lanes), saved: Saved::Nothing }
            }
        };
        let y = self.out.forward(ops, &attended.output, purpose);
        (y, Activations { unnormed: self.query_norm.is_some().then_some(qkv), rotated, attended })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, pass: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let Pass { ops, context: Context::Packed(packed), .. } = pass else { unreachable!("training has no cache") };
        let d_attended = self.out.backward(ops, &kept.attended.output, dy);
        let qkv = self.by_span(&kept.rotated, packed);
        let by_span = ops.attend_backward(&d_attended, &qkv, &packed.queries, &packed.keys, &kept.attended);

        // A prompt's keys and values collect the gradients from all its completions.
        let d_qkv = kept.rotated.empty_like();
        let mut parts = self.heads.split(&d_qkv, &self.heads.keys_and_values(&d_qkv));
        parts.q.copy_(&by_span.q);
        ops.sum_rows(&parts.k, &packed.key_rows, &by_span.k);
        ops.sum_rows(&parts.v, &packed.key_rows, &by_span.v);

        ops.rotate_backward(&d_qkv, kept.unnormed.as_ref().unwrap_or(&kept.rotated), self.rotation(pass));
        self.qkv.backward(ops, x, &d_qkv)
    }

    fn rotation<'a>(&'a self, pass: Pass<'a>) -> Rotation<'a> {
        let weights = self.query_norm.as_ref().zip(self.key_norm.as_ref());
        let head_norms =
            weights.map(|(queries, keys)| HeadNorms { queries: pass.norm(queries), keys: pass.norm(keys) });
        Rotation { heads: self.heads, angles: pass.angles, head_norms }
    }

    /// With a copy of its prompt's keys and values before each completion's own.
    fn by_span(&self, qkv: &Tensor, packed: &Packed) -> Qkv {
        self.heads.split(qkv, &packed.key_rows.of(&self.heads.keys_and_values(qkv)))
    }
}
