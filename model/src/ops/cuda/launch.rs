//! A kernel's launch as a value, and the choice of the compiled variant that it may run.

use std::ops::RangeInclusive;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::variants::{self, Variant};
use crate::trace;

pub trait Backend: Sync {
    /// The launch's arguments have the variant's types, and keep its promises.
    fn run(&self, launch: &Launch, variant: &'static Variant) -> Result<()>;
}

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Tensor(&'a Tensor),
    Int(i32),
    Float(f32),
}

pub struct Launch<'a> {
    kernel: &'static str,
    pub grid: [u32; 3],
    pub arguments: Vec<Argument<'a>>,
    /// The values that the grid and the arguments allow each constant.
    constants: Vec<(&'static str, RangeInclusive<i64>)>,
}

impl<'a> Launch<'a> {
    pub fn new(kernel: &'static str, programs: &[i64]) -> Self {
        const MOST: [i64; 3] = [i32::MAX as i64, 65_535, 65_535];
        let mut grid = [1; 3];
        for (axis, count) in programs.iter().enumerate() {
            assert!(*count <= MOST[axis], "the grid of {kernel}, {programs:?}, is too large for a GPU");
            grid[axis] = *count as u32;
        }
        Self { kernel, grid, arguments: Vec::new(), constants: Vec::new() }
    }

    pub fn tensors<const N: usize>(mut self, tensors: [&'a Tensor; N]) -> Self {
        assert!(tensors.iter().all(|tensor| tensor.is_contiguous()), "{} needs contiguous tensors", self.kernel);
        self.arguments.extend(tensors.map(Argument::Tensor));
        self
    }

    /// A matrix whose stride the kernel is told.
    pub fn strided(mut self, matrix: &'a Tensor) -> Self {
        assert_eq!(matrix.stride()[1..], [1], "{} needs contiguous rows", self.kernel);
        self.arguments.push(Argument::Tensor(matrix));
        self
    }

    pub fn ints<const N: usize>(mut self, values: [i64; N]) -> Self {
        self.arguments.extend(values.map(|value| Argument::Int(value.try_into().expect("a size fits 32 bits"))));
        self
    }

    pub fn float(mut self, value: f64) -> Self {
        self.arguments.push(Argument::Float(value as f32));
        self
    }

    pub fn constant(mut self, name: &'static str, value: i64) -> Self {
        self.constants.push((name, value..=value));
        self
    }

    /// For a block that must hold `value` elements, and masks the rest.
    pub fn at_least(mut self, name: &'static str, value: i64) -> Self {
        self.constants.push((name, value..=i64::MAX));
        self
    }

    /// Like tch's own calls, it panics on an error.
    pub fn run_on(self, backend: &impl Backend) {
        let variant = self.variant();
        if !self.grid.contains(&0) {
            trace::as_one(self.kernel, || backend.run(&self, variant))
                .unwrap_or_else(|error| panic!("the kernel {} failed: {error:#}", self.kernel));
        }
    }

    /// The one device of all its tensors.
    pub fn device(&self) -> Device {
        let mut devices = self.arguments.iter().filter_map(Argument::tensor).map(Tensor::device);
        let first = devices.next().expect("a kernel has a tensor");
        assert!(devices.all(|device| device == first), "the tensors of {} are on several devices", self.kernel);
        first
    }

    fn variant(&self) -> &'static Variant {
        let given: Vec<(&str, usize)> = self.arguments.iter().map(Argument::type_and_bits).collect();
        let suits = |variant: &&Variant| {
            let mut pairs = variant.parameters.iter().zip(&given);
            variant.parameters.len() == given.len()
                && self.constants.iter().all(|(name, allowed)| allowed.contains(&variant.constants[*name]))
                && pairs.all(|(wanted, (kind, bits))| wanted.r#type == *kind && bits.is_multiple_of(wanted.multiple_of))
        };
        let found = variants::of(self.kernel).iter().find(suits);
        found.unwrap_or_else(|| panic!("no variant of {} takes {given:?} with {:?}", self.kernel, self.constants))
    }
}

impl<'a> Argument<'a> {
    pub fn tensor(&self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// Its type as Triton writes it, and the value that the kernel gets.
    pub fn type_and_bits(&self) -> (&'static str, usize) {
        match self {
            Self::Int(value) => ("i32", *value as u32 as usize),
            Self::Float(value) => ("fp32", value.to_bits() as usize),
            Self::Tensor(tensor) => {
                let kind = match tensor.kind() {
                    Kind::BFloat16 => "*bf16",
                    Kind::Float => "*fp32",
                    Kind::Uint8 => "*u8",
                    Kind::Int => "*i32",
                    Kind::Int64 => "*i64",
                    _ => "a type that no kernel takes",
                };
                (kind, tensor.data_ptr() as usize)
            }
        }
    }
}
