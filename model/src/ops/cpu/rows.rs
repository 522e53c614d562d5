//! Kernels' access to tensor memory, and their threads. A kernel widens a row to fp32, works on it in cache, and
//! narrows it again, so that one body serves both precisions.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use tch::{Device, Kind, Tensor};

use super::simd::prefetch;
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

    /// A row of an fp32 matrix that no task is writing.
    #[inline(always)]
    pub fn floats(self, row: usize) -> &'a [f32] {
        assert!(!self.bf16);
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.data.cast::<f32>().add(self.offset(row, 0, self.width)), self.width) }
    }

    /// All of an fp32 matrix whose rows lie end to end.
    ///
    /// # Safety
    /// Nothing else may touch these cells while the slice lives.
    #[inline(always)]
    pub unsafe fn all_floats_mut(self) -> &'a mut [f32] {
        assert!(!self.bf16 && self.stride == self.width);
        // SAFETY: the cells have this type, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.data.cast(), self.count * self.width) }
    }

    /// Whether each row is a whole number of aligned 32-bit words.
    #[inline(always)]
    pub fn has_whole_pairs(self) -> bool {
        self.bf16
            && self.width.is_multiple_of(2)
            && self.stride.is_multiple_of(2)
            && self.data.cast::<f32>().is_aligned()
    }

    /// Such a matrix or an fp32 one, which no task is writing, as words; and the step from one row to the next.
    #[inline(always)]
    pub fn words(self) -> (&'a [f32], usize) {
        assert!(!self.bf16 || self.has_whole_pairs());
        let (end, cells) = (self.offset(self.count - 1, self.width, 0), if self.bf16 { 2 } else { 1 });
        // SAFETY: both ends lie within the tensor, and any bits are an f32.
        (unsafe { std::slice::from_raw_parts(self.data.cast(), end / cells) }, self.stride / cells)
    }

    #[inline(always)]
    pub fn is_bf16(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    pub fn stride(self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.count);
        Self { data: self.address(rows.start, 0).cast_mut(), count: rows.len(), ..self }
    }

    #[inline(always)]
    pub fn columns(self, columns: Range<usize>) -> Self {
        assert!(columns.start <= columns.end && columns.end <= self.width);
        Self { data: self.address(0, columns.start).cast_mut(), width: columns.len(), ..self }
    }

    /// Where a cell would be, even one outside the matrix.
    #[inline(always)]
    pub fn address(self, row: usize, column: usize) -> *const u8 {
        self.data.wrapping_add((row * self.stride + column) * if self.bf16 { 2 } else { 4 })
    }

    /// Asks for cells that will soon be needed. They need not exist.
    #[inline(always)]
    pub fn prefetch(self, row: usize, column: usize, len: usize) {
        let (mut line, end) = (self.address(row, column), self.address(row, column + len));
        while line < end {
            prefetch(line);
            line = line.wrapping_add(64);
        }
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

pub fn empty(rows: usize, width: usize, kind: Kind) -> Tensor {
    Tensor::empty([rows as i64, width as i64], (kind, Device::Cpu))
}

pub fn floats(vector: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; vector.numel()];
    Rows::new(&vector.contiguous().view([1, -1])).read(0, 0, &mut values);
    values
}

pub fn integers(vector: &Tensor) -> Vec<i64> {
    vector.try_into().expect("indices are a vector")
}
