//! The most that a GPU could do, against which a run shows what it gets.

use tch::{Device, Kind};

use crate::Compute;
use crate::bridge::{self, Attribute};

#[derive(Clone, Copy, Debug)]
pub struct Peak {
    /// Of dense products with sums in fp32, at the highest clock.
    pub flops_per_s: f64,
    pub bytes_per_s: f64,
}

struct Facts {
    name: String,
    /// The compute capability, such as 8 and 9.
    generation: [u32; 2],
    processors: u32,
    clock_khz: u32,
    memory_clock_khz: u32,
    bus_bits: u32,
}

impl Peak {
    /// Nothing for a CPU, or for a GPU of a generation that is not known here.
    pub fn of(Compute { device, kind }: Compute) -> Option<Self> {
        let Device::Cuda(gpu) = device else { return None };
        let ask = |attribute| bridge::gpu_attribute(gpu, attribute).ok();
        let facts = Facts {
            name: bridge::gpu_name(gpu).ok()?,
            generation: [ask(Attribute::Major)?, ask(Attribute::Minor)?],
            processors: ask(Attribute::Processors)?,
            clock_khz: ask(Attribute::ClockKhz)?,
            memory_clock_khz: ask(Attribute::MemoryClockKhz)?,
            bus_bits: ask(Attribute::BusBits)?,
        };
        facts.peak(kind)
    }
}

impl Facts {
    fn peak(&self, kind: Kind) -> Option<Peak> {
        let each_cycle = match (self.generation, kind) {
            ([8, 0], Kind::Float) => 128.0,
            ([8..=12, _], Kind::Float) => 256.0,
            ([8, 0], _) => 2048.0,
            // Gaming cards sum in fp32 at half the rate.
            ([8 | 12, _], _) if self.name.contains("GeForce") => 512.0,
            ([8 | 12, _], _) => 1024.0,
            ([9, _], _) => 4096.0,
            ([10, _], _) => 8192.0,
            _ => return None,
        };
        Some(Peak {
            flops_per_s: each_cycle * f64::from(self.processors) * f64::from(self.clock_khz) * 1e3,
            // Memory moves data on both edges of its clock.
            bytes_per_s: 2.0 * f64::from(self.memory_clock_khz) * 1e3 * f64::from(self.bus_bits) / 8.0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peaks_are_those_of_nvidia_s_data_sheets() {
        for (name, generation, processors, clock_mhz, memory_mhz, bus_bits, tflops, gb_per_s) in [
            ("NVIDIA A100-SXM4-80GB", [8, 0], 108, 1410, 1593, 5120, 312.0, 2039.0),
            ("NVIDIA H100 80GB HBM3", [9, 0], 132, 1830, 2619, 5120, 989.0, 3350.0),
            ("NVIDIA GeForce RTX 4090", [8, 9], 128, 2520, 10_501, 384, 165.2, 1008.0),
        ] {
            let [clock_khz, memory_clock_khz] = [clock_mhz * 1000, memory_mhz * 1000];
            let facts = Facts { name: name.into(), generation, processors, clock_khz, memory_clock_khz, bus_bits };
            let peak = facts.peak(Kind::BFloat16).unwrap();
            assert!((peak.flops_per_s / 1e12 / tflops - 1.0).abs() < 0.005, "{name}: {peak:?}");
            assert!((peak.bytes_per_s / 1e9 / gb_per_s - 1.0).abs() < 0.005, "{name}: {peak:?}");
        }
    }
}
