//! Causal attention with rotary positions, in which several query heads may share a key head.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::linear::Linear;
use super::{Cache, CachedLanes, Context, Finder, Pass, Store, whole_image};
use crate::architecture::spec::{AttentionSpec, KeySource, OwnColumns};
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
    keys: KeySource,
    value_norm: Option<Parameter>,
    lends_as: Option<usize>,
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
            let keys = names.keys.as_ref().map_or_else(|| find.ones(spec.heads.size), |name| find.weight(name));
            Some(QkWeights { queries: find.weight(&names.queries), keys })
        };
        Self {
            heads: spec.heads,
            rope: find.architecture.ropes().iter().position(|rope| **rope == spec.rope).expect("each rope is listed"),
            qkv: find.linear(&spec.qkv),
            out: find.linear(&spec.out),
            head_norms: norms(true),
            whole_norms: norms(false),
            own_columns: spec.qk_norms.as_ref().and_then(|norms| norms.among_ranks.clone()),
            keys: spec.keys,
            value_norm: spec.normalizes_values.then(|| find.ones(spec.heads.size)),
            lends_as: spec.lends_as,
            is_gated: spec.is_gated,
            sinks: spec.sinks.as_ref().map(|name| find.parameter(name)),
        }
    }

    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let Pass { ops, purpose, context, .. } = pass;
        let mut qkv = self.completed(self.qkv.forward(ops, x, purpose));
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
        let normed = self.with_values_normed(normed, |values, weight| pass.normalize(&values(&qkv), weight));
        let write = cache.map(|Cache { store, rows, recent_rows }| match store {
            Store::Everything(pool) => CacheWrite { pool, rows },
            Store::Window(pool) => CacheWrite { pool, rows: recent_rows },
            _ => unreachable!("attention stores keys and values"),
        });
        let rotated =
            ops.rotate(&normed, self.rotation(pass), write.filter(|_| !matches!(self.keys, KeySource::Borrowed(_))));
        let pool = || write.expect("a pass that reads the cache writes to it first").pool;
        let from_cache = |output: Tensor| Attended { output, saved: Saved::Nothing };
        let sinks = self.sinks.as_ref();
        let attended = match context {
            Context::Packed(packed) => {
                let qkv = self.by_span(pass, &rotated);
                let attended = ops.attend(&qkv, sinks, &packed.queries, &packed.keys);
                for image in pass.whole_images() {
                    image.rows_of(&attended.output).copy_(&whole_image::attend(&image.part_of(&qkv)));
                }
                attended
            }
            Context::Cached(lanes) => {
                from_cache(ops.attend_cached(&rotated, self.heads, sinks, pool(), self.own(lanes)))
            }
            Context::Extended(lanes, new) => {
                let output = ops.attend_extended(&rotated, self.heads, sinks, pool(), self.own(lanes), new);
                for image in pass.whole_images() {
                    let (first, count) = image.visible(self.heads);
                    let rows = self.own(lanes).tables.get(image.sequence as i64).narrow(0, first, count);
                    let qkv = self.heads.split(&image.rows_of(&rotated), &pool().index_select(0, &rows));
                    image.rows_of(&output).copy_(&whole_image::attend(&qkv));
                }
                from_cache(output)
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
        let qkv = self.by_span(pass, &kept.rotated);
        let d_attended = gated(&d_gated, gates);
        let d_causal = match pass.order.seen.as_ref().filter(|seen| !seen.wholes.is_empty()) {
            Some(seen) => d_attended.index_fill(0, &seen.rows, 0.0),
            None => d_attended.shallow_clone(),
        };
        let mut by_span =
            ops.attend_backward(&d_causal, &qkv, self.sinks.as_ref(), &packed.queries, &packed.keys, &kept.attended);
        for image in pass.whole_images() {
            whole_image::attend_backward(&image.rows_of(&d_attended), &image.part_of(&qkv), image.part_of(&by_span));
        }
        self.settle_loans(pass, &mut by_span);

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
        d_qkv = self.with_values_normed(d_qkv, |values, weight| {
            pass.normalize_backward(&values(&d_normed), &values(unnormed), weight)
        });
        if let Some(gates) = gates {
            d_qkv = self.put_gates(&d_qkv, &Tensor::sigmoid_backward(&(d_gated * &kept.attended.output), gates));
        }
        self.qkv.backward(ops, x, &self.completed_backward(d_qkv))
    }

    /// With columns for the keys and values that were not projected. Those of borrowed ones are never read.
    fn completed(&self, projected: Tensor) -> Tensor {
        let (queries, keys) = (self.heads.query_width(), self.heads.key_width());
        match self.keys {
            KeySource::Projected => projected,
            KeySource::KeysAsValues => Tensor::cat(&[&projected, &projected.narrow(1, queries, keys)], 1),
            KeySource::Borrowed(_) => projected.constant_pad_nd([0, 2 * keys]),
        }
    }

    fn completed_backward(&self, d_qkv: Tensor) -> Tensor {
        let parts = || self.heads.split(&d_qkv, &self.heads.keys_and_values(&d_qkv));
        match self.keys {
            KeySource::Projected => d_qkv,
            KeySource::KeysAsValues => Tensor::cat(&[parts().q, parts().k + parts().v], 1),
            KeySource::Borrowed(_) => parts().q.contiguous(),
        }
    }

    /// If the values have a norm, `qkv` with what `make` gives in their place. That gets a way to take the values out of
    /// such a matrix, a row for each head.
    fn with_values_normed(
        &self,
        qkv: Tensor,
        make: impl Fn(&dyn Fn(&Tensor) -> Tensor, &Parameter) -> Tensor,
    ) -> Tensor {
        let Some(weight) = &self.value_norm else { return qkv };
        let (start, width) = (self.heads.query_width() + self.heads.key_width(), self.heads.key_width());
        let values = make(&|all| all.narrow(1, start, width).reshape([-1, self.heads.size]), weight);
        Tensor::cat(&[qkv.narrow(1, 0, start), values.view([-1, width])], 1)
    }

    /// A borrower leaves the gradients of its keys and values for their lender, which adds them to its own.
    fn settle_loans(&self, pass: Pass, by_span: &mut Qkv) {
        let mut owed = pass.order.lent_gradients.borrow_mut();
        if let KeySource::Borrowed(lender) = self.keys {
            let own = Tensor::cat(&[&by_span.k, &by_span.v], 1).to_kind(Kind::Float);
            let all = owed.remove(&lender).into_iter().fold(own, |own, earlier| own + earlier);
            owed.insert(lender, all);
        } else if let Some(all) = self.lends_as.and_then(|block| owed.remove(&block)) {
            for (own, theirs) in [&mut by_span.k, &mut by_span.v].into_iter().zip(all.chunk(2, 1)) {
                *own = (&*own + theirs).to_kind(own.kind());
            }
        }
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
    fn by_span(&self, pass: Pass, qkv: &Tensor) -> Qkv {
        let mut lent = pass.order.lent.borrow_mut();
        if let KeySource::Borrowed(lender) = self.keys {
            return self.heads.split(qkv, &lent[&lender]);
        }
        let own = pass.packed().key_rows.of(&self.heads.keys_and_values(qkv));
        lent.extend(self.lends_as.map(|block| (block, own.shallow_clone())));
        self.heads.split(qkv, &own)
    }
}

fn gated(x: &Tensor, gates: Option<&Tensor>) -> Tensor {
    gates.map_or_else(|| x.shallow_clone(), |gates| x * gates)
}
