//! Copies part of a product's operand into the order in which the [tiles](super::tile) read it.

use std::ops::Range;

use super::rows::Rows;

/// A matrix as one side of a product. Its *inputs* are summed over, and its *outputs* remain.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// `[outputs, inputs]`.
    ByOutput(Rows<'a>),
    /// `[inputs, outputs]`.
    ByInput(Rows<'a>),
}

/// A *panel* has a *line* of `width` words, one for each of its outputs, for each input or each pair of inputs.
/// What lies beyond the operand's edge is zero.
#[derive(Clone, Copy)]
pub struct Layout {
    pub width: usize,
    pub pairs: bool,
}

/// An operand that is stored by output is turned this many outputs at a time.
const TURNED: usize = 8;

impl Layout {
    pub fn lines(self, inputs: usize) -> usize {
        if self.pairs { inputs.div_ceil(2) } else { inputs }
    }
}

impl Operand<'_> {
    pub fn outputs(self) -> usize {
        match self {
            Self::ByOutput(rows) => rows.count,
            Self::ByInput(rows) => rows.width,
        }
    }

    pub fn inputs(self) -> usize {
        match self {
            Self::ByOutput(rows) => rows.width,
            Self::ByInput(rows) => rows.count,
        }
    }

    /// How much scratch space [`Self::fill`] needs for so many outputs and inputs.
    pub fn scratch(self, layout: Layout, outputs: usize, inputs: usize) -> usize {
        match self {
            Self::ByOutput(_) => TURNED * layout.lines(inputs),
            Self::ByInput(_) => outputs.next_multiple_of(layout.width),
        }
    }

    /// Fills `panels` with those of these outputs, end to end.
    #[inline(always)]
    pub fn fill(
        self,
        layout: Layout,
        outputs: Range<usize>,
        inputs: Range<usize>,
        panels: &mut [f32],
        scratch: &mut [f32],
    ) {
        let scratch = &mut scratch[..self.scratch(layout, outputs.len(), inputs.len())];
        match self {
            Self::ByOutput(matrix) => turn(matrix, layout, outputs, inputs, panels, scratch),
            // With a fixed width, a line is copied in a few instructions.
            Self::ByInput(matrix) => match layout.width {
                6 => deal::<6>(matrix, layout, outputs, inputs, panels, scratch),
                8 => deal::<8>(matrix, layout, outputs, inputs, panels, scratch),
                16 => deal::<16>(matrix, layout, outputs, inputs, panels, scratch),
                64 => deal::<64>(matrix, layout, outputs, inputs, panels, scratch),
                width => unreachable!("no kernel is {width} wide"),
            },
        }
    }
}

/// Deals each row of `matrix`, or each pair of rows, out among the panels.
#[inline(always)]
fn deal<const WIDTH: usize>(
    matrix: Rows,
    layout: Layout,
    outputs: Range<usize>,
    inputs: Range<usize>,
    panels: &mut [f32],
    words: &mut [f32],
) {
    /// Rows lie too far apart for the processor to see which comes next.
    const ROWS_AHEAD: usize = 8;
    let (lines, panels) = (panels.len() / words.len(), panels.as_chunks_mut::<WIDTH>().0);
    let (first, count) = (outputs.start, outputs.len());
    words[count..].fill(0.0);
    for line in 0..lines {
        let row = inputs.start + if layout.pairs { 2 * line } else { line };
        matrix.prefetch(row + ROWS_AHEAD, first, count);
        if !layout.pairs {
            matrix.read(row, first, &mut words[..count]);
        } else if row + 1 < inputs.end {
            matrix.prefetch(row + 1 + ROWS_AHEAD, first, count);
            let cells = matrix.cells(row, first, count).iter().zip(matrix.cells(row + 1, first, count));
            for (word, (first, second)) in words.iter_mut().zip(cells) {
                *word = pair(*first, *second);
            }
        } else {
            for (word, first) in words.iter_mut().zip(matrix.cells(row, first, count)) {
                *word = pair(*first, 0);
            }
        }
        for (panel, words) in words.as_chunks::<WIDTH>().0.iter().enumerate() {
            panels[panel * lines + line] = *words;
        }
    }
}

/// Makes each row of `matrix` a column of a panel.
#[inline(always)]
fn turn(
    matrix: Rows,
    layout: Layout,
    outputs: Range<usize>,
    inputs: Range<usize>,
    panels: &mut [f32],
    rows: &mut [f32],
) {
    let lines = layout.lines(inputs.len());
    for (index, panel) in panels.chunks_exact_mut(lines * layout.width).enumerate() {
        for column in (0..layout.width).step_by(TURNED) {
            for (row, words) in (outputs.start + index * layout.width + column..).zip(rows.chunks_exact_mut(lines)) {
                if row >= outputs.end {
                    words.fill(0.0);
                } else if layout.pairs {
                    let (pairs, odd) = matrix.cells(row, inputs.start, inputs.len()).as_chunks::<2>();
                    for (word, [first, second]) in words.iter_mut().zip(pairs) {
                        *word = pair(*first, *second);
                    }
                    if let [last] = odd {
                        words[lines - 1] = pair(*last, 0);
                    }
                } else {
                    matrix.read(row, inputs.start, words);
                }
            }
            let rows: [&[f32]; TURNED] = std::array::from_fn(|row| &rows[row * lines..][..lines]);
            for (line, words) in (0..lines).zip(panel.chunks_exact_mut(layout.width)) {
                words[column..column + TURNED].copy_from_slice(&rows.map(|row| row[line]));
            }
        }
    }
}

#[inline(always)]
fn pair(first: u16, second: u16) -> f32 {
    f32::from_bits(u32::from(first) | u32::from(second) << 16)
}
