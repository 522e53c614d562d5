//! One step of the gated delta rule. A head's state is read once, changed in the cache, and written once.

use tch::{Kind, Tensor};

use super::rows::{Rows, parallel};
use super::vector::zip;
use super::{empty, floats};
use crate::ops::DeltaTokens;

pub fn step(tokens: &DeltaTokens, states: &Tensor, from: &[i64], to: &[i64]) -> Tensor {
    let (_, heads, key_size, value_size) = states.size4().expect("a state is a matrix for each head");
    let by_head = [&tokens.queries, &tokens.keys, &tokens.values].map(|all| all.flatten(0, 1));
    let [queries, keys, values] = by_head.each_ref().map(Rows::new);
    let (log_decay, strength) = (floats(&tokens.log_decay), floats(&tokens.strength));
    let (states, result) = (states.view([-1, key_size * value_size]), empty(values.count, values.width, Kind::Float));
    let (states, out, heads) = (Rows::new(&states), Rows::new(&result), heads as usize);
    parallel(
        out.count,
        [states.width, out.width, out.width],
        #[inline(always)]
        |task, [state, news, recalled]| {
            let (lane, head, decay) = (task / heads, task % heads, log_decay[task].exp());
            states.read(from[lane] as usize * heads + head, 0, state);
            news.copy_from_slice(values.floats(task));
            for (row, key) in state.chunks_exact(out.width).zip(keys.floats(task)) {
                zip(news, row, |news, known| news - key * decay * known);
            }
            recalled.fill(0.0);
            for ((row, key), query) in
                state.chunks_exact_mut(out.width).zip(keys.floats(task)).zip(queries.floats(task))
            {
                let written = key * strength[task];
                zip(row, news, |known, news| known * decay + written * news);
                zip(recalled, row, |sum, known| sum + query * known);
            }
            states.write(to[lane] as usize * heads + head, 0, state);
            out.write(task, 0, recalled);
        },
    );
    result.view_as(&tokens.values)
}
