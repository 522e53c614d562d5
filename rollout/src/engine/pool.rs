//! Which of a fixed number of things are free: the KV cache's rows, or its tables.

/// What was given back goes out again first, so that a lightly used cache keeps touching the same memory.
pub struct Pool {
    given_back: Vec<u32>,
    untouched: std::ops::Range<u32>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { given_back: Vec::new(), untouched: 0..size.try_into().expect("a pool is numbered in 32 bits") }
    }

    pub fn free(&self) -> usize {
        self.given_back.len() + self.untouched.len()
    }

    pub fn take(&mut self) -> u32 {
        self.given_back.pop().or_else(|| self.untouched.next()).expect("its user has checked that one is free")
    }

    pub fn give_back(&mut self, taken: u32) {
        self.given_back.push(taken);
    }
}
