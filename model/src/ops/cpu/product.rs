//! Matrix products of any shape, in fp32 or bf16, summed in fp32.
//!
//! Unlike libtorch's, they fetch the next weights while they multiply, add a weight's gradient straight into fp32, and
//! are as fast in bf16 on a processor that has no arithmetic for it. A result has the same bits whatever the threads
//! and the other rows.
//!
//! The right operand is cut into *slabs*, each copied into panels that all threads share. A task takes a *block* of
//! the left operand's rows, which stays in its second-level cache, through some of those panels.

use std::ops::Range;
use std::sync::LazyLock;

use tch::{Kind, Tensor};

use super::panels::{Layout, Operand};
use super::rows::{Rows, empty, floats, in_turns};
use super::stretches::Stretch;
use super::tile::{Format, Kernel, Left, Panel, Sums, TILE};
use super::vector::zip;
use crate::runtime::instructions::Isa;

const SLAB_INPUTS: usize = 1536;
const SLAB_OUTPUTS: usize = 3072;
/// Under half of a second-level cache of 512 KiB.
const BLOCK_WORDS: usize = 56_000;
/// A block's sums are written out this many columns at a time, as whole cache lines.
const STRIP: usize = 64;
/// Fewer multiplications than this are not worth waking another thread for.
const WORK_A_TASK: usize = 1 << 19;

/// The kernel for each format.
pub struct Products {
    floats: Kernel,
    widened: Kernel,
    pairs: Kernel,
}

/// A weight that is laid out as panels already.
pub struct PackedWeight {
    /// A row for each panel.
    panels: Tensor,
    layout: Layout,
    pub outputs: usize,
    inputs: usize,
    kind: Kind,
}

/// A clone has the same memory.
impl Clone for PackedWeight {
    fn clone(&self) -> Self {
        Self { panels: self.panels.shallow_clone(), ..*self }
    }
}

impl PackedWeight {
    /// Takes on `weight` `[out, in]`.
    pub fn set(&self, weight: &Tensor) {
        let Self { layout, outputs, inputs, .. } = *self;
        let (operand, out) = (Operand::ByOutput(Rows::new(weight)), Rows::new(&self.panels));
        assert_eq!((operand.outputs(), operand.inputs(), weight.kind()), (outputs, inputs, self.kind));
        in_turns(
            out.count,
            WORK_A_TASK.div_ceil(16 * out.width),
            [out.width, operand.scratch(layout, layout.width, inputs)],
            #[inline(always)]
            |panel, [words, scratch]| {
                operand.fill(layout, part(outputs, layout.width, panel), 0..inputs, words, scratch);
                out.write(panel, 0, words);
            },
        );
    }

    /// These rows of the weight, as they were set. They must begin a panel.
    pub fn rows(&self, rows: Range<i64>) -> Tensor {
        let width = self.layout.width as i64;
        let panels = self.panels.slice(0, rows.start / width, (rows.end + width - 1) / width, 1);
        let by_row = panels.unflatten(1, [-1, width]).transpose(1, 2).contiguous().view(-1);
        by_row.view_dtype(self.kind).view([panels.size()[0] * width, -1]).narrow(0, 0, rows.end - rows.start).narrow(
            1,
            0,
            self.inputs as i64,
        )
    }
}

#[derive(Clone, Copy)]
enum Right<'a> {
    Plain(Operand<'a>),
    Packed(Rows<'a>),
}

/// What becomes of a block's sums: `out = sums + earlier + bias`.
#[derive(Clone, Copy)]
struct Destination<'a> {
    out: Rows<'a>,
    earlier: Option<Rows<'a>>,
    bias: Option<&'a [f32]>,
}

impl Products {
    pub fn new(kernel: impl Fn(Format) -> Kernel) -> Self {
        Self { floats: kernel(Format::Floats), widened: kernel(Format::Widened), pairs: kernel(Format::Pairs) }
    }

    /// For this processor.
    pub fn best() -> &'static Self {
        static BEST: LazyLock<Products> =
            LazyLock::new(|| Products::new(|format| Kernel::new(Isa::for_products(), format)));
        &BEST
    }

    /// `x weight^T + bias`.
    pub fn forward(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        self.apply(x, Right::Plain(Operand::ByOutput(Rows::new(weight))), weight.size()[0] as usize, bias)
    }

    /// The same bits as [`Self::forward`] gives, and sooner when there are few rows.
    pub fn packed(&self, x: &Tensor, weight: &PackedWeight, bias: Option<&Tensor>) -> Tensor {
        assert_eq!((x.size()[1] as usize, x.kind()), (weight.inputs, weight.kind), "the operands do not match");
        self.apply(x, Right::Packed(Rows::new(&weight.panels)), weight.outputs, bias)
    }

    /// As [`Self::packed`], for `groups` of rows that each have one of the `weights`: its index, its first row, and its
    /// number of rows. Where there are enough, a thread takes whole groups, and so never waits in the middle of one.
    pub fn packed_groups(&self, x: &Tensor, weights: &[PackedWeight], groups: &[(i64, i64, i64)]) -> Tensor {
        let fits = |weight: &PackedWeight| {
            (x.size()[1] as usize, x.kind(), weights[0].outputs) == (weight.inputs, weight.kind, weight.outputs)
        };
        assert!(weights.iter().all(fits), "the operands do not match");
        let (left, result) = (Rows::new(x), empty(x.size()[0] as usize, weights[0].outputs, x.kind()));
        let (out, panels) =
            (Rows::new(&result), Vec::from_iter(weights.iter().map(|weight| Rows::new(&weight.panels))));
        let one = |index: usize| {
            let (group, start, count) = groups[index];
            let (rows, right) = (start as usize..(start + count) as usize, Right::Packed(panels[group as usize]));
            let left = left.rows(rows.clone());
            multiply(self.kernel(left, right), Operand::ByOutput(left), right, None, out.rows(rows), false);
        };
        if groups.len() >= 4 * tch::get_num_threads() as usize {
            // libtorch gives work that starts within its threads no further ones.
            in_turns(groups.len(), 1, [], |index, []| one(index));
        } else {
            (0..groups.len()).for_each(one);
        }
        result
    }

    /// `dy weight`.
    pub fn backward(&self, dy: &Tensor, weight: &Tensor) -> Tensor {
        self.apply(dy, Right::Plain(Operand::ByInput(Rows::new(weight))), weight.size()[1] as usize, None)
    }

    /// `total += dy^T x`, where `total` is fp32.
    pub fn accumulate(&self, total: &Tensor, dy: &Tensor, x: &Tensor) {
        let in_pairs = x.kind() != Kind::Float && self.pairs.format == Format::Pairs;
        let kernel = if in_pairs { self.pairs } else { self.floats };
        let (left, right) = (Operand::ByInput(Rows::new(dy)), Operand::ByInput(Rows::new(x)));
        multiply(kernel, left, Right::Plain(right), None, Rows::new(total), true);
    }

    fn layout(&self, kind: Kind) -> Layout {
        Layout { width: self.floats.width, pairs: kind != Kind::Float }
    }

    /// The 32-bit words that a weight `[out, in]` takes as panels.
    pub fn words(&self, [outputs, inputs]: [i64; 2], kind: Kind) -> i64 {
        let layout = self.layout(kind);
        ((outputs as usize).next_multiple_of(layout.width) * layout.lines(inputs as usize)) as i64
    }

    /// Such a weight for [`Self::packed`], in `memory`, which has so many words of fp32.
    pub fn weight_in(&self, memory: &Tensor, [outputs, inputs]: [i64; 2], kind: Kind) -> PackedWeight {
        let (layout, outputs, inputs) = (self.layout(kind), outputs as usize, inputs as usize);
        PackedWeight { panels: memory.view([outputs.div_ceil(layout.width) as i64, -1]), layout, outputs, inputs, kind }
    }

    fn kernel(&self, left: Rows, right: Right) -> Kernel {
        match right {
            _ if left.has_whole_pairs() && self.pairs.format == Format::Pairs => self.pairs,
            Right::Packed(_) if left.is_bf16() => self.widened,
            // A weight that must be copied anyway is widened then, and not once for each tile.
            _ => self.floats,
        }
    }

    fn apply(&self, x: &Tensor, right: Right, outputs: usize, bias: Option<&Tensor>) -> Tensor {
        let (left, bias) = (Rows::new(x), bias.map(floats));
        let result = empty(left.count, outputs, x.kind());
        multiply(self.kernel(left, right), Operand::ByOutput(left), right, bias.as_deref(), Rows::new(&result), false);
        result
    }
}

/// Part `index` of `0..len`, when each has `size`.
#[inline(always)]
fn part(len: usize, size: usize, index: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// The size that cuts `len` into like parts of at most about `most`, each a multiple of `unit`.
fn even_size(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most).max(1)).max(1).next_multiple_of(unit)
}

/// Sets `out` to the product or, with `add`, adds that to it. It goes a slab at a time.
fn multiply(kernel: Kernel, left: Operand, right: Right, bias: Option<&[f32]>, out: Rows, add: bool) {
    let layout = Layout { width: kernel.width, pairs: kernel.format != Format::Floats };
    let (is_narrow, inputs) = (out.is_bf16(), left.inputs());
    assert!(left.outputs() == out.count && (add || inputs > 0), "the operands do not match");
    if let Right::Plain(right) = right {
        assert_eq!((right.inputs(), right.outputs()), (inputs, out.width), "the operands do not match");
    }
    if out.count == 0 {
        return;
    }
    let (slab_outputs, slab_inputs) = (even_size(out.width, SLAB_OUTPUTS, STRIP), even_size(inputs, SLAB_INPUTS, 2));
    // Sums are rounded to bf16 only when they are whole.
    let partial = (is_narrow && inputs > slab_inputs).then(|| empty(out.count, slab_outputs, Kind::Float));
    for outputs in (0..out.width.div_ceil(slab_outputs)).map(|index| part(out.width, slab_outputs, index)) {
        let out = out.columns(outputs.clone());
        let partial = partial.as_ref().map_or(out, |partial| Rows::new(partial).columns(0..out.width));
        for slab in (0..inputs.div_ceil(slab_inputs)).map(|index| part(inputs, slab_inputs, index)) {
            let copy;
            let panels = match right {
                Right::Plain(operand) => {
                    copy = copy_slab(operand, layout, outputs.clone(), slab.clone());
                    Rows::new(&copy)
                }
                Right::Packed(panels) => panels
                    .rows(outputs.start / layout.width..outputs.end.div_ceil(layout.width))
                    .columns(layout.lines(slab.start) * layout.width..layout.lines(slab.end) * layout.width),
            };
            let is_last = slab.end == inputs;
            let destination = Destination {
                out: if is_last { out } else { partial },
                earlier: (add || slab.start > 0).then_some(partial),
                bias: bias.filter(|_| is_last).map(|bias| &bias[outputs.clone()]),
            };
            multiply_slab(kernel, left, slab, panels, destination);
        }
    }
}

/// A row for each panel.
fn copy_slab(operand: Operand, layout: Layout, outputs: Range<usize>, inputs: Range<usize>) -> Tensor {
    let result = empty(outputs.len().div_ceil(layout.width), layout.width * layout.lines(inputs.len()), Kind::Float);
    let panels = Rows::new(&result);
    in_turns(
        outputs.len().div_ceil(STRIP),
        WORK_A_TASK.div_ceil(16 * STRIP * inputs.len()),
        [operand.scratch(layout, STRIP, inputs.len())],
        #[inline(always)]
        |strip, [scratch]| {
            let own = part(outputs.len(), STRIP, strip);
            // SAFETY: each strip has panels of its own.
            let words = unsafe { panels.rows(part(panels.count, STRIP / layout.width, strip)).all_floats_mut() };
            operand.fill(layout, outputs.start + own.start..outputs.start + own.end, inputs.clone(), words, scratch);
        },
    );
    result
}

fn multiply_slab(kernel: Kernel, left: Operand, inputs: Range<usize>, panels: Rows, destination: Destination) {
    let (rows, lines, threads) = (left.outputs(), panels.width / kernel.width, tch::get_num_threads() as usize);
    let layout = Layout { width: TILE, pairs: kernel.format == Format::Pairs };
    let row_words = if kernel.format == Format::Widened { 2 * lines } else { lines };
    // Processors with wider vectors have larger caches too.
    let block_words = BLOCK_WORDS * if kernel.width == STRIP { 2 } else { 1 };
    let height = even_size(rows, (block_words / row_words).clamp(6 * TILE, 48 * TILE), TILE);
    let blocks = rows.div_ceil(height);
    // Reading a weight takes as long as multiplying several rows by it.
    let worthwhile = (rows.max(16) * inputs.len() * destination.out.width).div_ceil(WORK_A_TASK);
    let stretches = Stretch::all(blocks, panels.count, threads.min(worthwhile).div_ceil(blocks).min(panels.count));
    // With one block a thread waits for memory, and is quickest if it reads its own stretch of the weights to the end.
    let tasks = stretches.len() + if blocks == 1 { 0 } else { 2 * threads };
    let in_place = matches!(left, Operand::ByOutput(matrix) if layout.pairs || !matrix.is_bf16());
    // An fp32 result holds its own earlier sums, so whole panels can go straight there.
    let is_direct = !destination.out.is_bf16() && destination.bias.is_none();
    in_turns(
        tasks,
        tasks.div_ceil(worthwhile),
        [if in_place { 0 } else { height * row_words }, height * STRIP, left.scratch(layout, height, 0).max(STRIP)],
        #[inline(always)]
        |task, [copy, sums, scratch]| {
            let stretch = Stretch::of_task(&stretches, task);
            let mut strips = std::iter::from_fn(|| stretch.take(STRIP / kernel.width)).peekable();
            if strips.peek().is_none() {
                return;
            }
            let block = part(rows, height, stretch.block);
            let by_row = |words, row_step| Left { words, rows: block.len(), row_step, input_step: 1, tile_step: None };
            let left = match left {
                Operand::ByOutput(matrix) if in_place => {
                    let (words, row_step) = matrix.rows(block.clone()).columns(inputs.clone()).words();
                    by_row(words, row_step)
                }
                Operand::ByOutput(matrix) => {
                    // After an odd number of inputs, the buffer's own zero completes the pair.
                    for (row, words) in block.clone().zip(copy.chunks_exact_mut(row_words)) {
                        matrix.read(row, inputs.start, &mut words[..inputs.len()]);
                    }
                    by_row(copy, row_words)
                }
                Operand::ByInput(_) => {
                    let words = &mut copy[..block.len().next_multiple_of(TILE) * row_words];
                    left.fill(layout, block.clone(), inputs.clone(), words, scratch);
                    Left { input_step: TILE, tile_step: Some(TILE * row_words), ..by_row(words, 1) }
                }
            };
            for strip in strips {
                let first = strip.start;
                let columns = first * kernel.width..destination.out.width.min(strip.end * kernel.width);
                let is_direct = is_direct && columns.len() == strip.len() * kernel.width;
                for at in strip {
                    let (words, ahead) = (panels.floats(at), panels.address(at + 1, 0));
                    let sums = if is_direct {
                        let cells = destination.out.rows(block.clone()).columns(part(columns.end, kernel.width, at));
                        Sums::in_matrix(cells, destination.earlier.is_some())
                    } else {
                        Sums::in_buffer(&mut sums[(at - first) * kernel.width..], STRIP, false)
                    };
                    kernel.multiply(left, Panel { words, lines, step: kernel.width, ahead }, sums);
                }
                if !is_direct {
                    destination.store(block.clone(), columns, sums, scratch);
                }
            }
        },
    );
}

impl Destination<'_> {
    /// `sums` has [`STRIP`] values for each row.
    #[inline(always)]
    fn store(self, rows: Range<usize>, columns: Range<usize>, sums: &mut [f32], scratch: &mut [f32]) {
        /// Rows lie too far apart for the processor to see which comes next.
        const ROWS_AHEAD: usize = 8;
        for (row, sums) in rows.zip(sums.chunks_exact_mut(STRIP)) {
            let sums = &mut sums[..columns.len()];
            self.earlier.unwrap_or(self.out).prefetch(row + ROWS_AHEAD, columns.start, columns.len());
            if let Some(earlier) = self.earlier {
                earlier.read(row, columns.start, &mut scratch[..columns.len()]);
                zip(sums, scratch, |sum, earlier| sum + earlier);
            }
            if let Some(bias) = self.bias {
                zip(sums, &bias[columns.clone()], |sum, bias| sum + bias);
            }
            self.out.write(row, columns.start, sums);
        }
    }
}
