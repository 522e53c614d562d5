//! Many new tokens after a cached state, by the scan that training takes.

use tch::{Kind, Tensor};

use super::{Delta, DeltaStates, Scanned};
use crate::architecture::spec::DeltaShape;
use crate::ops::packing::indices;
use crate::ops::{Extension, Extensions, Lanes, Ops};
use crate::upload;

pub fn extend(
    ops: &(impl Ops + ?Sized),
    layer: &Delta,
    projected: &Tensor,
    states: &DeltaStates,
    lanes: &Lanes,
    extensions: &Extensions,
) -> Tensor {
    let (device, taps, all) = (projected.device(), layer.shape.taps, &extensions.all);
    let rows_at = |position: fn(&Extension) -> usize| {
        let places = all.iter().map(|own| own.table * lanes.tables.size()[1] as usize + position(own));
        lanes.tables.take(&indices(places, device)).to_kind(Kind::Int64)
    };
    let from = rows_at(|own| own.position.saturating_sub(1));
    let is_first = upload(&Tensor::from_slice(&Vec::from_iter(all.iter().map(|own| own.position == 0))), device);
    let past = |all: &Tensor| all.index_select(0, &from).masked_fill(&is_first.view([-1, 1, 1, 1]), 0.0);

    let sequences = extensions.sequences(taps as usize, device);
    let rows = Tensor::cat(&[projected, &as_rows(layer.shape, &past(&states.histories), projected)], 0);
    let starts = past(&states.matrices).constant_pad_nd([0, 0, 0, 0, 0, 0, 0, 1]);
    let Scanned { mixed, ends } = ops.delta_scan(layer, &rows, sequences, Some(&starts));

    let last = indices(all.iter().map(|own| own.lanes.end - 1), device);
    let tails = sequences.earlier_rows().index_select(0, &last).narrow(1, 1, taps - 1).reshape(-1);
    let histories = layer.by_head(&rows.index_select(0, &tails)).unflatten(0, [-1, taps - 1]).transpose(1, 2);
    let to = rows_at(|own| own.end() - 1);
    let _ = states.histories.shallow_clone().index_copy_(0, &to, &histories.to_kind(Kind::Float));
    let _ = states.matrices.shallow_clone().index_copy_(0, &to, &ends.narrow(0, 0, all.len() as i64));
    mixed.narrow(0, 0, projected.size()[0])
}

/// The tokens of `histories` `[sequences, value heads, taps - 1, head width]`, as rows `like` projected ones. Only the
/// columns that are convolved are filled.
fn as_rows(shape: DeltaShape, histories: &Tensor, like: &Tensor) -> Tensor {
    let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = shape;
    let by_head = histories.transpose(1, 2).flatten(0, 1);
    let of_key_heads = by_head.slice(1, 0, value_heads, value_heads / key_heads);
    let parts = [
        of_key_heads.narrow(2, 0, key_size),
        of_key_heads.narrow(2, key_size, key_size),
        by_head.narrow(2, 2 * key_size, value_size),
    ];
    let convolved = Tensor::cat(&parts.map(|part| part.flatten(1, 2)), 1).to_kind(like.kind());
    convolved.constant_pad_nd([0, like.size()[1] - shape.convolved_width()])
}
