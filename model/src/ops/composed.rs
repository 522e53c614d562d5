//! What lies around attention, put together from smaller steps for the forms that do not fuse it.

use tch::{Kind, Tensor};

use super::{CacheWrite, Gated, Heads, Norm, Ops, Rotation};

/// Turns each head of a matrix in place, given their size, by the angles with these cosines and sines.
type Rotate = fn(&Tensor, i64, &Tensor, &Tensor);

pub fn rotate(ops: &dyn Ops, turn: Rotate, qkv: &Tensor, rotation: Rotation, cache: Option<CacheWrite>) -> Tensor {
    let Rotation { heads, angles, head_norms } = rotation;
    let rotated = if head_norms.is_some() { qkv.copy() } else { qkv.shallow_clone() };
    for (mut columns, norm) in normed_columns(&rotated, rotation) {
        let normed = ops.add_norm(&by_head(&columns, rotation), None, norm).output;
        columns.copy_(&normed.view_as(&columns));
    }
    turn(&queries_and_keys(&rotated, rotation), heads.size, &angles.cos, &angles.sin);
    if let Some(CacheWrite { pool, rows }) = cache {
        let _ = pool.shallow_clone().index_copy_(0, rows, &heads.keys_and_values(&rotated));
    }
    rotated
}

pub fn rotate_backward(ops: &dyn Ops, turn: Rotate, d_qkv: &Tensor, qkv: &Tensor, rotation: Rotation) {
    turn(&queries_and_keys(d_qkv, rotation), rotation.heads.size, &rotation.angles.cos, &-&rotation.angles.sin);
    for ((mut dy, norm), (x, _)) in normed_columns(d_qkv, rotation).into_iter().zip(normed_columns(qkv, rotation)) {
        let x = by_head(&x, rotation).to_kind(Kind::Float);
        let dx = ops.norm_backward(&by_head(&dy, rotation), &x, norm, &x.zeros_like());
        dy.copy_(&dx.view_as(&dy));
    }
}

pub fn take_gates(projected: &Tensor, heads: Heads, sigmoid: fn(&Tensor) -> Tensor) -> Gated {
    let parts = projected.split_with_sizes([2 * heads.query_width(), 2 * heads.key_width()], 1);
    let [queries, gates] = [0, 1].map(|half| parts[0].unflatten(1, [-1, 2, heads.size]).select(2, half).flatten(1, 2));
    Gated { qkv: Tensor::cat(&[&queries, &parts[1]], 1), gates: sigmoid(&gates) }
}

fn queries_and_keys(qkv: &Tensor, Rotation { heads, .. }: Rotation) -> Tensor {
    qkv.narrow(1, 0, heads.query_width() + heads.key_width())
}

/// The columns of the queries and those of the keys, each with its norm; or nothing.
fn normed_columns<'a>(qkv: &Tensor, Rotation { heads, head_norms, .. }: Rotation<'a>) -> Vec<(Tensor, Norm<'a>)> {
    let Some(norms) = head_norms else { return Vec::new() };
    vec![
        (qkv.narrow(1, 0, heads.query_width()), norms.queries),
        (qkv.narrow(1, heads.query_width(), heads.key_width()), norms.keys),
    ]
}

/// With a row for each head.
fn by_head(columns: &Tensor, rotation: Rotation) -> Tensor {
    columns.contiguous().view([-1, rotation.heads.size])
}
