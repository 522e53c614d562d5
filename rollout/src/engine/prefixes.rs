//! The prefix cache's index: a tree over token ids, in which each node has the cache row of its last token.
//!
//! All its rows were computed by the current weights. It knows nothing of who holds them.

use std::collections::HashMap;

/// A sequence of tokens that has been listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

/// A node: the prefix before it, and the key of its own token.
pub type Node = (Prefix, u64);

pub struct Prefixes {
    nodes: HashMap<Node, (Prefix, u32)>,
    /// The two roots have this number and the next, and all that were listed under them have higher ones.
    roots: u64,
    made: u64,
}

impl Prefixes {
    pub fn new() -> Self {
        Self { nodes: HashMap::new(), roots: 0, made: 2 }
    }

    /// No tokens yet. Under LongRoPE, long sequences have rows of their own.
    pub fn root(&self, is_long: bool) -> Prefix {
        Prefix(self.roots + u64::from(is_long))
    }

    /// The prefix that it ends, and its row.
    pub fn get(&self, node: Node) -> Option<(Prefix, u32)> {
        self.nodes.get(&node).copied()
    }

    /// Gives it this row, in place of any other. Returns the prefix that it ends.
    pub fn set(&mut self, node: Node, row: u32) -> Prefix {
        let entry = self.nodes.entry(node).or_insert((Prefix(self.made), row));
        self.made += 1;
        entry.1 = row;
        entry.0
    }

    pub fn remove(&mut self, node: Node) {
        self.nodes.remove(&node);
    }

    /// Forgets all, for new weights. Returns the rows that it had.
    pub fn clear(&mut self) -> Vec<u32> {
        self.roots = self.made;
        self.made += 2;
        self.nodes.drain().map(|(_, (_, row))| row).collect()
    }

    /// Whether this was listed since the weights last changed.
    pub fn is_current(&self, prefix: Prefix) -> bool {
        prefix.0 >= self.roots
    }
}
