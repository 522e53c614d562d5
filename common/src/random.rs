//! Random draws as pure functions of a seed and a position, so that no result depends on who computes it, or when.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The start of a SplitMix64 stream, which can be read at any position, and branched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seed(u64);

impl Seed {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The independent stream with this number.
    pub fn branch(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    /// The independent stream for this purpose.
    pub fn named(self, purpose: &str) -> Self {
        self.branch(xxhash_rust::xxh3::xxh3_64(purpose.as_bytes()))
    }

    /// Output `index`, from 0.
    pub fn bits(self, index: u64) -> u64 {
        let mut x = self.0.wrapping_add(GOLDEN_GAMMA.wrapping_mul(index.wrapping_add(1)));
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    /// Uniform between 0 and 1.
    pub fn uniform(self, index: u64) -> f64 {
        ((self.bits(index) >> 11) as f64 + 0.5) / (1u64 << 53) as f64
    }

    /// Standard normal, by Box and Muller's method from outputs `2 index` and `2 index + 1`.
    pub fn normal(self, index: u64) -> f64 {
        (-2.0 * self.uniform(2 * index).ln()).sqrt() * (std::f64::consts::TAU * self.uniform(2 * index + 1)).cos()
    }

    /// Item `position` of an endless walk over `0..len`, which takes a fresh shuffle on each pass.
    pub fn walk(self, position: u64, len: u64) -> u64 {
        // A Feistel network permutes the next even power of two. Applying it again until the value
        // falls in range permutes `0..len`, with nothing stored.
        let pass = self.branch(position / len);
        let half = len.next_power_of_two().ilog2().div_ceil(2).max(2);
        let mask = (1 << half) - 1;
        let mut value = position % len;
        loop {
            let (mut left, mut right) = (value >> half, value & mask);
            for round in 0..8 {
                (left, right) = (right, left ^ (pass.branch(round).bits(right) & mask));
            }
            value = left << half | right;
            if value < len {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_splitmix64() {
        assert_eq!(Seed::new(0).bits(0), 0xe220_a839_7b1d_cdaf);
        for (index, expected) in [-0.02824975, -0.22791952, 0.10309095].into_iter().enumerate() {
            assert!((Seed::new(1).normal(index as u64) - expected).abs() < 1e-8);
        }
    }

    #[test]
    fn each_pass_of_a_walk_is_a_fresh_permutation() {
        for len in [1, 2, 10, 64, 65, 1000] {
            let pass = |n: u64| (0..len).map(|i| Seed::new(3).walk(n * len + i, len)).collect::<Vec<_>>();
            assert!(len < 10 || pass(0) != pass(1));
            let mut sorted = pass(1);
            sorted.sort_unstable();
            assert_eq!(sorted, (0..len).collect::<Vec<_>>());
        }
    }
}
