//! Kernels' access to tensor memory, and their threads. A kernel widens a row to fp32, works on it in cache, and
//! narrows it again, so that one body serves both precisions.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};

use tch::{Device, Kind, Tensor};

use super::vector::widest;
use crate::bridge;

/// A matrix of fp32 or bf16 with contiguous rows.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    data: *mut u8,
    pub count: usize,
    pub width: usize,
    stride: usize,
    bf16: bool,
    tensor: PhantomData<&'a Tensor>,
}

// SAFETY: every kernel writes a cell from one task only, which is also the only task to read it, and the tensor's
// owner is blocked in `parallel` meanwhile.
unsafe impl Sync for Rows<'_> {}

impl<'a> Rows<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let ((count, width), stride) = (tensor.size2().expect("a matrix"), tensor.stride());
        assert!(tensor.device() == Device::Cpu && matches!(tensor.kind(), Kind::Float | Kind::BFloat16));
        assert!(stride[1] == 1 || width == 1, "rows must be contiguous");
        let (count, width, stride, bf16) =
            (count as usize, width as usize, stride[0] as usize, tensor.kind() != Kind::Float);
        Self { data: tensor.data_ptr().cast(), count, width, stride, bf16, tensor: PhantomData }
    }

    #[inline(always)]
    fn offset(self, row: usize, column: usize, len: usize) -> usize {
        assert!(row < self.count && column + len <= self.width, "a kernel went outside its tensor");
        row * self.stride + column
    }

    /// Fills `values` from the cells that start at `column` of `row`.
    #[inline(always)]
    pub fn read(self, row: usize, column: usize, values: &mut [f32]) {
        let (offset, len) = (self.offset(row, column, values.len()), values.len());
        if self.bf16 {
            // SAFETY: `offset` checked the range, and the cells have this type.
            let cells = unsafe { std::slice::from_raw_parts(self.data.cast::<u16>().add(offset), len) };
            for (value, cell) in values.iter_mut().zip(cells) {
                *value = f32::from_bits(u32::from(*cell) << 16);
            }
        } else {
            // SAFETY: as above.
            values.copy_from_slice(unsafe { std::slice::from_raw_parts(self.data.cast::<f32>().add(offset), len) });
        }
    }

    /// Cells of a bf16 matrix that no task is writing.
    #[inline(always)]
    pub fn cells(self, row: usize, column: usize, len: usize) -> &'a [u16] {
        assert!(self.bf16);
        // SAFETY: `offset` checks the range, and the cells have this type.
        unsafe { std::slice::from_raw_parts(self.data.cast::<u16>().add(self.offset(row, column, len)), len) }
    }

    /// A row that no task is writing, as fp32: where it lies if it has that type, and otherwise in `buffer`.
    #[inline(always)]
    pub fn widened<'b>(self, row: usize, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if self.bf16 {
            self.read(row, 0, buffer);
            buffer
        } else {
            self.floats(row)
        }
    }

    /// A row of an fp32 matrix that no task is writing.
    #[inline(always)]
    pub fn floats(self, row: usize) -> &'a [f32] {
        assert!(!self.bf16);
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.data.cast::<f32>().add(self.offset(row, 0, self.width)), self.width) }
    }

    /// Such a bf16 matrix as 32-bit words, from pair `first` of the first of `rows` to the end of the last.
    #[inline(always)]
    pub fn pairs(self, rows: std::ops::Range<usize>, first: usize) -> &'a [f32] {
        let (start, end) = (self.offset(rows.start, 2 * first, 0), self.offset(rows.end - 1, self.width, 0));
        let data = self.data.cast::<u16>().wrapping_add(start).cast::<f32>();
        assert!(self.bf16 && data.is_aligned() && self.stride.is_multiple_of(2) && start <= end);
        // SAFETY: both ends lie within the tensor, and any bits are an f32.
        unsafe { std::slice::from_raw_parts(data, (end - start) / 2) }
    }

    /// Where a row would start, even one past the end. It is for prefetching only.
    #[inline(always)]
    pub fn address(self, row: usize) -> *const u8 {
        self.data.wrapping_add(row * self.stride * if self.bf16 { 2 } else { 4 })
    }

    pub fn pair_stride(self) -> usize {
        self.stride / 2
    }

    #[inline(always)]
    pub fn write(self, row: usize, column: usize, values: &[f32]) {
        let (offset, len) = (self.offset(row, column, values.len()), values.len());
        if self.bf16 {
            // SAFETY: `offset` checked the range, the cells have this type, and no other task touches them.
            let cells = unsafe { std::slice::from_raw_parts_mut(self.data.cast::<u16>().add(offset), len) };
            for (cell, value) in cells.iter_mut().zip(values) {
                let nearest_even = value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) >> 16;
                *cell = if value.is_nan() { 0x7fc0 } else { nearest_even as u16 };
            }
        } else {
            // SAFETY: as above.
            unsafe { std::slice::from_raw_parts_mut(self.data.cast::<f32>().add(offset), len) }.copy_from_slice(values);
        }
    }
}

/// The cells of a contiguous int32 tensor, which nothing writes while a kernel runs.
pub fn int32s(tensor: &Tensor) -> &[i32] {
    assert!(tensor.device() == Device::Cpu && tensor.kind() == Kind::Int && tensor.is_contiguous());
    // SAFETY: the assertion checked where the cells lie, and their type.
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

/// Runs `task(index, buffers)` for each index below `count`, on libtorch's threads. Each thread has its own
/// buffers, of the lengths given, which also tell roughly how long a task takes.
#[inline(always)]
pub fn parallel<const N: usize>(count: usize, lengths: [usize; N], task: impl Fn(usize, [&mut [f32]; N]) + Sync) {
    const VALUES_A_TURN: usize = 16_384;
    in_turns(count, VALUES_A_TURN.div_ceil(lengths.iter().sum::<usize>().max(1)), lengths, task);
}

/// As [`parallel`], with each thread taking `turn` tasks at a time.
#[inline(always)]
pub fn in_turns<const N: usize>(
    count: usize,
    turn: usize,
    lengths: [usize; N],
    task: impl Fn(usize, [&mut [f32]; N]) + Sync,
) {
    let next = AtomicUsize::new(0);
    let work = || {
        // Each buffer starts on a cache line.
        let mut storage = lengths.map(|len| vec![0f32; len + 15]);
        let mut buffers = storage.each_mut().map(|values| {
            let (start, len) = (values.as_ptr().align_offset(64).min(15), values.len() - 15);
            &mut values[start..start + len]
        });
        widest(
            #[inline(always)]
            || {
                loop {
                    let start = next.fetch_add(turn, Ordering::Relaxed);
                    if start >= count {
                        break;
                    }
                    for index in start..count.min(start + turn) {
                        task(index, buffers.each_mut().map(|buffer| &mut **buffer));
                    }
                }
            },
        );
    };
    if count <= turn { work() } else { bridge::on_each_thread(&work) }
}

/// A matrix in a buffer, with the steps between its rows and between its columns.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    steps: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Self { values: &values[..rows * columns], shape: [rows, columns], steps: [columns, 1] }
    }

    pub fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], steps: [self.steps[1], self.steps[0]], ..self }
    }

    /// `out = self * other + keep * out`, with `out` stored by rows.
    pub fn times(self, other: Self, keep: f32, out: &mut [f32]) {
        let ([m, k], [inner, n]) = (self.shape, other.shape);
        assert!(k == inner && out.len() >= m * n);
        let ([a_row, a_column], [b_row, b_column]) = (self.steps.map(|s| s as isize), other.steps.map(|s| s as isize));
        let (a, b, c) = (self.values.as_ptr(), other.values.as_ptr(), out.as_mut_ptr());
        // SAFETY: `new` and the assertion checked all three lengths, and `out` is borrowed exclusively.
        unsafe { matrixmultiply::sgemm(m, k, n, 1.0, a, a_row, a_column, b, b_row, b_column, keep, c, n as isize, 1) }
    }
}
