//! Attention in training: cuDNN's for long spans, and flash attention for the rest.
//!
//! cuDNN is the faster, but libtorch reaches it reliably only for one dense sequence, whose causal mask starts at its
//! first key, and builds a plan for each length. So a span is padded in front for its prompt, and behind to one of a
//! few lengths. That pays where the span is long and the padding is little.

use std::ops::Range;

use tch::Tensor;

use super::libraries;
use crate::ops::packing::Spans;
use crate::ops::portable::by_head;
use crate::ops::{Attended, Call, Qkv, Run, Saved, Sinks};
use crate::runtime::Fallback;
use crate::{bridge, runtime};

const FEWEST_KEYS: usize = 2048;
/// cuDNN is about 1.7 times as fast, so it wins while padding adds less work than this.
const MOST_PADDING: f64 = 1.4;
/// libtorch's number for cuDNN among its ways to compute attention.
const CUDNN: i64 = 3;

fn padded_length(keys: usize) -> usize {
    keys.next_multiple_of((keys.next_power_of_two() / 16).max(512))
}

fn is_long(queries: usize, keys: usize) -> bool {
    let square = |length: usize| (length as f64).powi(2);
    keys >= FEWEST_KEYS && square(padded_length(keys)) <= MOST_PADDING * (square(keys) - square(keys - queries))
}

/// libtorch chooses cuDNN on the GPUs where it is the faster, and never in a deterministic process. On a CPU its dense
/// attention stands in.
fn has_cudnn(qkv: &Qkv) -> bool {
    bridge::prepare_cudnn();
    let [q, k, v] = by_head(qkv).map(|x| {
        let shape = [1, FEWEST_KEYS as i64, x.size()[1], qkv.heads.size];
        Tensor::empty(shape, (x.kind(), x.device())).transpose(1, 2).set_requires_grad(true)
    });
    match q.device().is_cuda() {
        true => Tensor::internal_fused_sdp_choice(&q, &k, &v, None::<Tensor>, 0.0, true, None, true) == CUDNN,
        false => !runtime::is_deterministic(),
    }
}

fn rows(x: &Tensor, rows: &Range<usize>) -> Tensor {
    x.narrow(0, rows.start as i64, rows.len() as i64)
}

fn part(qkv: &Qkv, query_rows: &Range<usize>, key_rows: &Range<usize>) -> Qkv {
    Qkv { q: rows(&qkv.q, query_rows), k: rows(&qkv.k, key_rows), v: rows(&qkv.v, key_rows), heads: qkv.heads }
}

/// From `[rows, heads, size]`, whose last row is at position `keys - 1`.
fn pad(x: &Tensor, keys: usize) -> Tensor {
    let (before, after) = (keys as i64 - x.size()[0], (padded_length(keys) - keys) as i64);
    x.constant_pad_nd([0, 0, 0, 0, before, after]).unsqueeze(0).transpose(1, 2)
}

/// The `count` rows that end at position `keys - 1`, as `[count, heads * size]`.
fn unpad(x: &Tensor, count: usize, keys: usize) -> Tensor {
    rows(&x.squeeze_dim(0).transpose(0, 1), &(keys - count..keys)).flatten(1, 2)
}

pub fn attend(qkv: &Qkv, sinks: Sinks, queries: &Spans, keys: &Spans) -> Attended {
    let sees_all = |keys: usize| qkv.heads.window.is_none_or(|window| keys <= window as usize);
    let long: Vec<bool> =
        queries.ranges.iter().zip(&keys.ranges).map(|(q, k)| is_long(q.len(), k.len()) && sees_all(k.len())).collect();
    if !long.contains(&true) || sinks.is_some() || runtime::has_fallen_back(Fallback::FlashAttention) || !has_cudnn(qkv)
    {
        return libraries::attend(qkv, sinks, queries, keys);
    }
    let (mut runs, mut outputs) = (Vec::new(), Vec::new());
    for spans in Vec::from_iter(0..long.len()).chunk_by(|a, b| !long[*a] && !long[*b]) {
        let (first, last) = (spans[0], spans[spans.len() - 1]);
        let query_rows = queries.ranges[first].start..queries.ranges[last].end;
        let key_rows = keys.ranges[first].start..keys.ranges[last].end;
        let own = part(qkv, &query_rows, &key_rows);
        let call = if long[first] {
            let inputs = by_head(&own).map(|x| pad(&x, key_rows.len()));
            let bridge::Softmaxed { output, logsumexp } = bridge::dense_attention(&inputs, qkv.heads.scale);
            outputs.push(unpad(&output, query_rows.len(), key_rows.len()));
            Call::Long { logsumexp }
        } else {
            let [queries, keys] = [queries, keys].map(|all| {
                let start = all.ranges[first].start;
                let ranges = all.ranges[first..=last].iter().map(|range| range.start - start..range.end - start);
                Spans::new(ranges.collect(), qkv.q.device())
            });
            let Attended { output, saved } = libraries::attend(&own, None, &queries, &keys);
            outputs.push(output);
            Call::Short { queries, keys, logsumexp: if let Saved::LogSumExp(own) = saved { Some(own) } else { None } }
        };
        runs.push(Run { query_rows, key_rows, call });
    }
    Attended { output: Tensor::cat(&outputs, 0), saved: Saved::Runs(runs) }
}

pub fn attend_backward(
    dy: &Tensor,
    qkv: &Qkv,
    sinks: Sinks,
    queries: &Spans,
    keys: &Spans,
    attended: &Attended,
) -> Qkv {
    let Saved::Runs(runs) = &attended.saved else {
        return libraries::attend_backward(dy, qkv, sinks, queries, keys, attended);
    };
    let heads = qkv.heads;
    let backward = |Run { query_rows, key_rows, call }: &Run| {
        let own = part(qkv, query_rows, key_rows);
        let [dy, output] = [dy, &attended.output].map(|all| rows(all, query_rows));
        match call {
            Call::Short { queries, keys, logsumexp } => {
                let saved = logsumexp.as_ref().map_or(Saved::Nothing, |own| Saved::LogSumExp(own.shallow_clone()));
                libraries::attend_backward(&dy, &own, None, queries, keys, &Attended { output, saved })
            }
            Call::Long { logsumexp } => {
                // The padding's outputs count for nothing, since their gradients are zeros.
                let (count, keys) = (query_rows.len(), key_rows.len());
                let [dy, output] = [dy, output].map(|x| pad(&x.unflatten(1, [-1, heads.size]), keys));
                let inputs = by_head(&own).map(|x| pad(&x, keys));
                let [q, k, v] = bridge::dense_attention_backward(&dy, &inputs, heads.scale, &output, logsumexp);
                Qkv { q: unpad(&q, count, keys), k: unpad(&k, keys, keys), v: unpad(&v, keys, keys), heads }
            }
        }
    };
    let parts: Vec<Qkv> = runs.iter().map(backward).collect();
    let join = |field: fn(&Qkv) -> &Tensor| Tensor::cat(&parts.iter().map(field).collect::<Vec<_>>(), 0);
    Qkv { q: join(|part| &part.q), k: join(|part| &part.k), v: join(|part| &part.v), heads }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_is_long_only_if_little_of_the_padded_work_is_wasted() {
        assert!(is_long(4000, 4100) && is_long(2000, 2048));
        assert!(!is_long(2000, 2047) && !is_long(500, 8192) && !is_long(2049, 2049));
    }
}
