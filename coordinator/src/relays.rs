//! Arranges the servers that relay weights as a tree under learner 0, in the order in which they come.

use std::net::SocketAddr;

#[derive(Default)]
pub struct Relays(Vec<SocketAddr>);

impl Relays {
    /// Returns the server from which this one should get its weights, unless that is learner 0.
    pub fn add(&mut self, address: SocketAddr, fanout: usize) -> Option<SocketAddr> {
        // A loopback address means nothing on another host.
        let is_alike = |other: &SocketAddr| other.ip().is_loopback() == address.ip().is_loopback();
        let earlier: Vec<SocketAddr> = self.0.iter().copied().filter(is_alike).collect();
        self.0.push(address);
        Some(earlier[earlier.len().checked_div(fanout)?.checked_sub(1)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_passes_on_to_at_most_the_fanout_and_loopback_stays_apart() {
        let mut relays = Relays::default();
        assert_eq!(relays.add(([127, 0, 0, 1], 9).into(), 2), None);
        let upstream = |port: u16| relays.add(([10, 0, 0, 1], port).into(), 2).map_or(0, |address| address.port());
        assert_eq!([1, 2, 3, 4, 5, 6, 7].map(upstream), [0, 0, 1, 1, 2, 2, 3]);
    }
}
