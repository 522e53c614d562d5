//! Causal attention with rotary positions, in which several query heads may share a key head.

use std::ops::Range;

use tch::Tensor;

use super::linear::Linear;
use super::{Cache, CachedLanes, Context, Finder, Pass, Store};
use crate::Packed;
use crate::architecture::spec::{AttentionSpec, OwnColumns};
use crate::ops::{Attended, CacheWrite, HeadNorms, Heads, Lanes, Parameter, Qkv, Rotation, Saved};

pub struct Attention {
    heads: Heads,
    /// Its place among the architecture's ropes.
    rope: usize,
    qkv: Linear,
    out: Linear,
    /// Of each head, or of all of a token's together.
    head_norms: Option<QkWeights>,
    whole_norms: Option<QkWeights>,
    own_columns: Option<OwnColumns>,
    is_gated: bool,
    sinks: Option<Parameter>,
}

struct QkWeights {
    queries: Parameter,
    keys: Parameter,
}

pub struct Activations {
    /// The queries, keys and values as they were projected, where there are norms to go back through.
    unnormed: Option<Tensor>,
    rotated: Tensor,
    attended: Attended,
    /// From 0 to 1, for each value of the result.
    gates: Option<Tensor>,
}

impl Attention {
    pub fn new(spec: &AttentionSpec, find: &Finder) -> Self {
        let norms = |by_head: bool| {
            let names = spec.qk_norms.as_ref().filter(|names| names.by_head == by_head)?;
            Some(QkWeights { queries: find.weight(&names.queries), keys: find.weight(&names.keys) })
        };
        Self {
            heads: spec.heads,
            rope: find.architecture.ropes().iter().position(|rope| **rope == spec.rope).expect("each rope is listed"),
            qkv: find.linear(&spec.qkv),
            out: find.linear(&spec.out),
            head_norms: norms(true),
            whole_norms: norms(false),
            own_columns: spec.qk_norms.as_ref().and_then(|norms| norms.among_ranks.clone()),
            is_gated: spec.is_gated,
            sinks: spec.sinks.as_ref().map(|name| find.parameter(name)),
        }
    }

    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let Pass { ops, purpose, context, .. } = pass;
        let mut qkv = self.qkv.forward(ops, x, purpose);
        let mut gates = None;
        if self.is_gated {
            let parts = ops.take_gates(&qkv, self.heads);
            qkv = parts.qkv;
            gates = Some(parts.gates);
        }
        let normed = match &self.own_columns {
            Some(own) => self.normalized_among_ranks(pass, &qkv, own),
            None => self.with_whole_norms(&qkv, |columns, _, weight| pass.normalize(columns, weight)),
        };
        let write = cache.map(|Cache { store, rows, recent_rows }| match store {
            Store::Everything(pool) => CacheWrite { pool, rows },
            Store::Window(pool) => CacheWrite { pool, rows: recent_rows },
            _ => unreachable!("attention stores keys and values"),
        });
        let rotated = ops.rotate(&normed, self.rotation(pass), write);
        let pool = || write.expect("a pass that reads the cache writes to it first").pool;
        let from_cache = |output: Tensor| Attended { output, saved: Saved::Nothing };
        let sinks = self.sinks.as_ref();
        let attended = match context {
            Context::Packed(packed) => {
                ops.attend(&self.by_span(&rotated, packed), sinks, &packed.queries, &packed.keys)
            }
            Context::Cached(lanes) => {
                from_cache(ops.attend_cached(&rotated, self.heads, sinks, pool(), self.own(lanes)))
            }
            Context::Extended(lanes, new) => {
                from_cache(ops.attend_extended(&rotated, self.heads, sinks, pool(), self.own(lanes), new))
            }
        };
        let y = self.out.forward(ops, &gated(&attended.output, gates.as_ref()), purpose);
        let has_norms = self.head_norms.is_some() || self.whole_norms.is_some();
        (y, Activations { unnormed: has_norms.then_some(qkv), rotated, attended, gates })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, pass: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let ops = pass.ops;
        let packed = pass.packed();
        let gates = kept.gates.as_ref();
        let d_gated = self.out.backward(ops, &gated(&kept.attended.output, gates), dy);
        let qkv = self.by_span(&kept.rotated, packed);
        let by_span = ops.attend_backward(
            &gated(&d_gated, gates),
            &qkv,
            self.sinks.as_ref(),
            &packed.queries,
            &packed.keys,
            &kept.attended,
        );

        // A prompt's keys and values collect the gradients from all its completions.
        let d_normed = kept.rotated.empty_like();
        let mut parts = self.heads.split(&d_normed, &self.heads.keys_and_values(&d_normed));
        parts.q.copy_(&by_span.q);
        ops.sum_rows(&parts.k, &packed.key_rows, &by_span.k);
        ops.sum_rows(&parts.v, &packed.key_rows, &by_span.v);

        let unnormed = kept.unnormed.as_ref().unwrap_or(&kept.rotated);
        ops.rotate_backward(&d_normed, unnormed, self.rotation(pass));
        let mut d_qkv = self.with_whole_norms(&d_normed, |dy, start, weight| {
            pass.normalize_backward(dy, &unnormed.narrow(1, start, dy.size()[1]), weight)
        });
        if let Some(gates) = gates {
            d_qkv = self.put_gates(&d_qkv, &Tensor::sigmoid_backward(&(d_gated * &kept.attended.output), gates));
        }
        self.qkv.backward(ops, x, &d_qkv)
    }

    /// The lanes over this layer's pool.
    fn own<'a>(&self, lanes: &'a CachedLanes) -> &'a Lanes {
        if self.heads.window.is_some() { lanes.recent() } else { &lanes.all }
    }

    /// The reverse of [`Ops::take_gates`](crate::ops::Ops::take_gates), for gradients.
    fn put_gates(&self, qkv: &Tensor, gates: &Tensor) -> Tensor {
        let by_head =
            [&qkv.narrow(1, 0, self.heads.query_width()), gates].map(|x| x.unflatten(1, [-1, self.heads.size]));
        Tensor::cat(&[Tensor::stack(&by_head, 2).flatten(1, 3), self.heads.keys_and_values(qkv)], 1)
    }

    /// `qkv` with its queries and its keys each put through `change`, which also gets their first column and their norm.
    fn with_whole_norms(&self, qkv: &Tensor, change: impl Fn(&Tensor, i64, &Parameter) -> Tensor) -> Tensor {
        let Some(norms) = &self.whole_norms else { return qkv.shallow_clone() };
        let Qkv { q, k, v, .. } = self.heads.split(qkv, &self.heads.keys_and_values(qkv));
        Tensor::cat(&[change(&q, 0, &norms.queries), change(&k, self.heads.query_width(), &norms.keys), v], 1)
    }

    /// A norm over all heads needs those of the other ranks too.
    fn normalized_among_ranks(&self, pass: Pass, qkv: &Tensor, own: &OwnColumns) -> Tensor {
        let (norms, ranks) = self.whole_norms.as_ref().zip(pass.ranks).expect("a share of such a layer has both");
        let Qkv { q, k, v, .. } = self.heads.split(qkv, &self.heads.keys_and_values(qkv));
        let widths = [own.all.query_width(), own.all.key_width()];
        let columns = |all: &Tensor, own: &Range<i64>| all.slice(1, own.start, own.end, 1);
        let all = qkv.new_zeros([qkv.size()[0], widths[0] + widths[1]], (qkv.kind(), qkv.device()));
        if own.is_first_with_queries {
            columns(&all, &own.queries).copy_(&q);
        }
        if own.is_first_with_keys {
            columns(&all, &own.keys).copy_(&k);
        }
        let all = ranks.sum(all).split_with_sizes(widths, 1);
        let all = Tensor::cat(&[pass.normalize(&all[0], &norms.queries), pass.normalize(&all[1], &norms.keys)], 1);
        Tensor::cat(&[columns(&all, &own.queries), columns(&all, &own.keys), v], 1)
    }

    fn rotation<'a>(&'a self, pass: Pass<'a>) -> Rotation<'a> {
        let norms = |QkWeights { queries, keys }: &'a QkWeights| HeadNorms {
            queries: pass.norm(queries),
            keys: pass.norm(keys),
        };
        Rotation {
            heads: self.heads,
            angles: &pass.order.angles[self.rope],
            head_norms: self.head_norms.as_ref().map(norms),
        }
    }

    /// With a copy of its prompt's keys and values before each completion's own.
    fn by_span(&self, qkv: &Tensor, packed: &Packed) -> Qkv {
        self.heads.split(qkv, &packed.key_rows.of(&self.heads.keys_and_values(qkv)))
    }
}

fn gated(x: &Tensor, gates: Option<&Tensor>) -> Tensor {
    gates.map_or_else(|| x.shallow_clone(), |gates| x * gates)
}
