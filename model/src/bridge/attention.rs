//! libtorch's attention kernels that tch does not expose.

use std::ptr::null;

use tch::Tensor;

use super::{Error, In, Out, tensors};
use crate::architecture::spec::Heads;
use crate::ops::packing::Spans;

/// Attention's output, and the logsumexp of its scores.
pub struct Softmaxed {
    pub output: Tensor,
    pub logsumexp: Tensor,
}

#[repr(C)]
struct FlashSpans {
    query_starts: In,
    key_starts: In,
    key_lengths: In,
    longest_query: i64,
    longest_key: i64,
    /// The earlier keys that a query sees, or -1 for all.
    window: i64,
    scale: f64,
}

#[repr(C)]
struct Dense {
    q: In,
    k: In,
    v: In,
    scale: f64,
}

unsafe extern "C" {
    fn stagger_dense_attention(inputs: Dense, out: Out, logsumexp: Out) -> Error;
    fn stagger_dense_attention_backward(inputs: Dense, dy: In, out: In, lse: In, dq: Out, dk: Out, dv: Out) -> Error;
    fn stagger_flash(q: In, k: In, v: In, spans: FlashSpans, causal: bool, out: Out, logsumexp: Out) -> Error;
}

/// CUDA's flash attention of `q` `[queries, heads, size]` over `k` and `v` `[keys, kv heads, size]`. Returns the
/// output and its logsumexp `[heads, queries]`. Causal key spans must tile `k`; others may lie anywhere in it.
pub fn flash_attention(
    [q, k, v]: [&Tensor; 3],
    heads: Heads,
    queries: &Spans,
    keys: &Spans,
    causal: bool,
) -> Softmaxed {
    let spans = FlashSpans {
        query_starts: queries.starts.as_ptr(),
        key_starts: keys.starts.as_ptr(),
        key_lengths: if causal { null() } else { keys.lengths.as_ptr() },
        longest_query: queries.longest,
        longest_key: keys.longest,
        window: heads.window.map_or(-1, |window| window - 1),
        scale: heads.scale,
    };
    // SAFETY: see the parent module's note; the lengths may be null.
    let [output, logsumexp] =
        tensors(|[out, lse]| unsafe { stagger_flash(q.as_ptr(), k.as_ptr(), v.as_ptr(), spans, causal, out, lse) });
    Softmaxed { output, logsumexp }
}

/// cuDNN's causal attention over one sequence, with each tensor as `[1, heads, length, size]`. Returns the output and
/// its logsumexp.
pub fn dense_attention([q, k, v]: &[Tensor; 3], scale: f64) -> Softmaxed {
    let inputs = Dense { q: q.as_ptr(), k: k.as_ptr(), v: v.as_ptr(), scale };
    // SAFETY: see the parent module's note.
    let [output, logsumexp] = tensors(|[out, logsumexp]| unsafe { stagger_dense_attention(inputs, out, logsumexp) });
    Softmaxed { output, logsumexp }
}

/// The gradients of the three inputs, given that of the output and the two results of [`dense_attention`].
pub fn dense_attention_backward(
    dy: &Tensor,
    [q, k, v]: &[Tensor; 3],
    scale: f64,
    output: &Tensor,
    logsumexp: &Tensor,
) -> [Tensor; 3] {
    let inputs = Dense { q: q.as_ptr(), k: k.as_ptr(), v: v.as_ptr(), scale };
    let [out, logsumexp] = [output, logsumexp].map(Tensor::as_ptr);
    // SAFETY: see the parent module's note.
    tensors(|[dq, dk, dv]| unsafe { stagger_dense_attention_backward(inputs, dy.as_ptr(), out, logsumexp, dq, dk, dv) })
}
