//! The parts of a trajectory whose history was rewritten: what each shares with an earlier one, and which fit one pass.

use std::ops::Range;

use stagger_common::Trajectory;

/// A shared token is not computed again, but its keys and values are copied. So many copies take the memory of one row.
const COPIES_IN_A_ROW: usize = 32;

/// Some of a trajectory's parts, as one pass computes them.
pub struct Parts<'a> {
    pub(crate) trajectory: &'a Trajectory,
    pub(crate) all: Vec<Part>,
}

pub(crate) struct Part {
    /// Its tokens, among the trajectory's.
    pub tokens: Range<usize>,
    /// Those that the pass predicts. A part with no trained token has one output, after its end.
    pub outputs: Vec<usize>,
    /// How many of its first tokens have their rows in an earlier part, and that part's place.
    pub shared: usize,
    pub shared_with: usize,
}

impl Part {
    /// The last output's own token predicts nothing, so it has no row.
    pub fn fed(&self) -> Range<usize> {
        self.tokens.start..self.outputs[self.outputs.len() - 1]
    }

    fn cost(&self) -> usize {
        self.tokens.len() - self.shared + self.shared / COPIES_IN_A_ROW
    }
}

impl<'a> Parts<'a> {
    pub fn whole(trajectory: &'a Trajectory) -> Self {
        Self::in_pieces(trajectory, usize::MAX, usize::MAX).remove(0)
    }

    /// Pieces that each cost at most `budget`, unless one is a single part. To keep a part with the one that it mostly
    /// repeats, a piece may cost up to `most`.
    pub fn in_pieces(trajectory: &'a Trajectory, budget: usize, most: usize) -> Vec<Self> {
        let mut pieces = Vec::new();
        let mut piece = Self { trajectory, all: Vec::new() };
        for tokens in trajectory.parts() {
            let mut part = piece.next(tokens);
            let limit = if part.shared >= part.tokens.len() / 2 { budget.max(most) } else { budget };
            if !piece.all.is_empty() && piece.cost() + part.cost() > limit {
                pieces.push(std::mem::replace(&mut piece, Self { trajectory, all: Vec::new() }));
                part = piece.next(part.tokens);
            }
            piece.all.push(part);
        }
        pieces.push(piece);
        pieces
    }

    /// The memory that a whole trajectory takes in a pass, in tokens and without its prompt.
    pub fn cost_of(trajectory: &'a Trajectory) -> usize {
        if trajectory.restarts.is_empty() { trajectory.tokens.len() } else { Self::whole(trajectory).cost() }
    }

    fn cost(&self) -> usize {
        self.all.iter().map(Part::cost).sum()
    }

    /// The part with these `tokens`, as it would follow those so far.
    fn next(&self, tokens: Range<usize>) -> Part {
        let within = |span: Range<usize>| span.start.max(tokens.start)..span.end.min(tokens.end);
        let mut outputs = Vec::from_iter(self.trajectory.trained_spans().flat_map(within));
        if outputs.is_empty() {
            outputs.push(tokens.end);
        }
        let part = Part { tokens, outputs, shared: 0, shared_with: 0 };
        let ids = |part: &Part| &self.trajectory.tokens[part.fed()];
        let in_common = |earlier: &Part| ids(earlier).iter().zip(ids(&part)).take_while(|(a, b)| a == b).count();
        let (shared, shared_with) = self.all.iter().map(in_common).zip(0..).max().unwrap_or_default();
        Part { shared, shared_with, ..part }
    }
}

#[cfg(test)]
mod tests {
    use stagger_common::Content;

    use super::*;

    #[test]
    fn a_part_stays_with_the_one_that_it_mostly_repeats_for_as_long_as_the_model_holds_them() {
        let mut content = Content::default();
        // Each has 100 tokens: so many of a history, and then its own.
        for (own, (history, shared)) in (10..).zip([(1, 90), (1, 90), (1, 64), (2, 90)]) {
            content.push_part(&[vec![history; shared], vec![own; 100 - shared]].concat(), std::iter::once(0..95));
        }
        let trajectory = Trajectory::new(content).unwrap();
        let costs = |budget, most| Vec::from_iter(Parts::in_pieces(&trajectory, budget, most).iter().map(Parts::cost));
        assert_eq!(Parts::cost_of(&trajectory), 100 + (10 + 2) + (36 + 2) + 100);
        assert_eq!([costs(250, 0), costs(50, 999), costs(50, 120)], [vec![250], vec![150, 100], vec![112, 100, 100]]);
    }
}
