//! The gated delta rule over a whole sequence, a chunk at a time, in calls that autograd can go back through.
//!
//! For each token, the state `S` fades, takes in `u = strength (v - S^T k)` as `S += k u^T`, and gives `S^T q`. Within a
//! chunk each `u` depends on those before it, which makes a triangular system. All chunks solve theirs at once, for
//! any starting state, and only the states are then passed on in order.

use tch::Tensor;

use super::Tokens;

const CHUNK: i64 = 64;

/// `tokens` has a row for each token of one sequence, and `state` is `[heads, key size, value size]`. Returns the
/// results `[tokens, heads, value size]`, and the state after the last.
pub(super) fn scan(tokens: &Tokens, mut state: Tensor) -> (Tensor, Tensor) {
    let length = tokens.keys.size()[0];
    let size = CHUNK.min(length);
    // As `[chunks, heads, size, width]`. Tokens of zeros, which change nothing, fill the last chunk.
    let chunked = |x: &Tensor| {
        x.constant_pad_nd([0, 0, 0, 0, 0, (size - length % size) % size]).unflatten(0, [-1, size]).transpose(1, 2)
    };
    let [queries, keys, values] = [&tokens.queries, &tokens.keys, &tokens.values].map(chunked);
    let strength = chunked(&tokens.strength.unsqueeze(2));
    let log_kept = chunked(&tokens.log_decay.unsqueeze(2)).cumsum(2, None);

    // What is left of each token at each later one. The later ones' own exponentials would overflow.
    let fading = (&log_kept - log_kept.transpose(2, 3)).tril(0).exp().tril(0);
    let overlap = |x: &Tensor| x.matmul(&keys.transpose(2, 3)) * &fading;
    let system = (overlap(&keys) * &strength).tril(-1);
    let solve = |x: Tensor| system.linalg_solve_triangular(&(x * &strength), false, true, true);
    let (from_values, from_state) = (solve(values), solve(&keys * log_kept.exp()));
    let at_end = log_kept.narrow(2, -1, 1);
    let parts = [
        from_values,
        from_state,
        &queries * log_kept.exp(),
        overlap(&queries),
        at_end.exp(),
        (&keys * (&at_end - &log_kept).exp()).transpose(2, 3),
    ];

    let [from_values, from_state, cues, within, kept, written] = parts.map(|all| all.unbind(0));
    let mut results = Vec::new();
    for chunk in 0..kept.len() {
        let news = &from_values[chunk] - from_state[chunk].matmul(&state);
        results.push(cues[chunk].matmul(&state) + within[chunk].matmul(&news));
        state = &kept[chunk] * state + written[chunk].matmul(&news);
    }
    (Tensor::cat(&results, 1).transpose(0, 1).narrow(0, 0, length), state)
}
