//! Collectives among ranks that share one process, as they do in every test of a step.

use std::sync::Barrier;
use std::time::Duration;

use stagger_model::{Meeting, Mesh, Rendezvous};
use tch::Device;

#[test]
fn groups_that_begin_at_the_same_moment_each_get_their_own_sum() {
    const GROUPS: usize = 4;
    let (folder, joined) = (tempfile::tempdir().unwrap(), Barrier::new(2 * GROUPS));
    let sum = |round: usize, group: usize, rank: usize| {
        let meeting = Meeting::File(folder.path().join(format!("{round}-{group}")));
        let rendezvous = Rendezvous { meeting, rank, size: 2, device: Device::Cpu, timeout: Duration::from_secs(60) };
        let mesh = Mesh::join(rendezvous);
        joined.wait();
        assert_eq!(mesh.unwrap().sum([(10 * group + rank) as f64]).unwrap(), [(20 * group + 1) as f64]);
    };
    for round in 0..100 {
        std::thread::scope(|scope| {
            for index in 0..2 * GROUPS {
                scope.spawn(move || sum(round, index / 2, index % 2));
            }
        });
    }
}
