//! Shares a machine's cores and GPUs among a run's processes.

use std::fmt;

use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::records::Role;
use stagger_model::Compute;
use tch::{Cuda, Device};

/// NCCL otherwise listens on the network, without authentication.
pub const LOOPBACK: [(&str, &str); 1] = [("NCCL_SOCKET_IFNAME", "lo")];

pub struct Machine {
    pub cores: Vec<usize>,
    /// 0 for a run on the CPU.
    pub gpus: usize,
    /// Whether `cores` are this run's own, rather than a container's quota of a larger machine.
    pub can_pin: bool,
}

/// The share of one learner, or of one server with all its ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub role: Role,
    pub rank: usize,
    pub threads: usize,
    /// Empty when the process may run on any.
    pub cores: Vec<usize>,
    pub gpu: Option<usize>,
    /// A server's ranks each have so many threads, and share the cores.
    pub ranks: usize,
    /// Of the ranks after the first.
    pub other_gpus: Vec<usize>,
}

#[derive(Debug, Serialize)]
pub struct Placement {
    /// Learners first. In single-node mode both seats are one process.
    pub seats: Vec<Seat>,
    /// NCCL needs a GPU for each learner.
    pub nccl: bool,
    single_node: bool,
}

impl Machine {
    pub fn detect(compute: Compute) -> Self {
        let gpus = if compute.device.is_cuda() { Cuda::device_count() as usize } else { 0 };
        Self { cores: cores(), gpus, can_pin: cores() == allowed_cores() }
    }
}

/// As many cores as this process can keep busy.
pub fn cores() -> Vec<usize> {
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    allowed_cores().into_iter().chain(0..).take(count).collect()
}

#[cfg(target_os = "linux")]
fn allowed_cores() -> Vec<usize> {
    let Ok(set) = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)) else { return Vec::new() };
    (0..nix::sched::CpuSet::count()).filter(|core| set.is_set(*core) == Ok(true)).collect()
}

/// Keeps this thread, and all that it starts, on `cores`.
#[cfg(target_os = "linux")]
pub fn pin(cores: &[usize]) -> nix::Result<()> {
    let mut set = nix::sched::CpuSet::new();
    cores.iter().try_for_each(|core| set.set(*core))?;
    if cores.is_empty() { Ok(()) } else { nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &set) }
}

#[cfg(not(target_os = "linux"))]
fn allowed_cores() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
pub fn pin(_: &[usize]) -> nix::Result<()> {
    Ok(())
}

/// For so many `ranks`, from the `first` GPU on, counting round those in sight. On a CPU, all are on that.
pub fn devices(like: Device, first: usize, ranks: usize) -> Vec<Device> {
    let device =
        |at: usize| if like.is_cuda() { Device::Cuda(at % Cuda::device_count() as usize) } else { Device::Cpu };
    (first..first + ranks).map(device).collect()
}

impl Placement {
    pub fn new(config: &Config, machine: &Machine) -> Self {
        let &Config { rollouts, learners, single_node, .. } = config;
        let rollouts = if config.algo.is_supervised() { 0 } else { rollouts };
        let ranks = config.gpus_per_rollout.max(1);
        let cores = machine.cores.len();
        let gpus = machine.gpus;
        let processes = if single_node { 1 } else { rollouts * ranks + learners };
        let each = (cores / processes).max(1);
        // Learners move in step, so spare cores go to all of them or to none.
        let spare = cores.saturating_sub(each * processes) / learners;
        let [learner_threads, rollout_threads] =
            if config.threads > 0 { [config.threads; 2] } else { [each + spare, each] };
        let pinned =
            machine.can_pin && !single_node && learners * learner_threads + rollouts * ranks * rollout_threads <= cores;

        let mut free = machine.cores.iter().copied();
        let mut seat = |role, rank, threads: usize, wanted: Vec<usize>| {
            let cores = free.by_ref().take(if pinned { threads * wanted.len() } else { 0 }).collect();
            let mut own = wanted.iter().filter_map(|gpu| gpu.checked_rem(gpus));
            Seat { role, rank, threads, cores, gpu: own.next(), ranks: wanted.len(), other_gpus: own.collect() }
        };
        let mut seats =
            Vec::from_iter((0..learners).map(|rank| seat(Role::Learner, rank, learner_threads, vec![rank])));
        // Servers take the GPUs that learners leave, and share theirs only if those are too few for one.
        let left = if single_node { 0 } else { gpus.saturating_sub(learners) };
        let gpu = |at: usize| if left >= ranks { learners + at % left } else { at };
        let of_server = |rank: usize| (rank * ranks..(rank + 1) * ranks).map(gpu).collect();
        seats.extend((0..rollouts).map(|rank| seat(Role::Rollout, rank, rollout_threads, of_server(rank))));
        Self { seats, nccl: gpus >= learners, single_node }
    }

    /// With `gpus_per_rollout` as it was settled for this machine.
    pub fn applied_to(&self, config: &Config) -> Config {
        Config { gpus_per_rollout: self.seats.iter().map(|seat| seat.ranks).fold(1, usize::max), ..config.clone() }
    }

    pub fn headline(&self) -> String {
        let count = |role: Role| self.seats.iter().filter(|seat| seat.role == role).count();
        let first = &self.seats[0];
        let learners = count(Role::Learner);
        let device = if first.gpu.is_some() { "GPU" } else { "CPU" };
        let link = match first.gpu {
            _ if self.single_node => {
                return format!("one process with both roles on the {device}, with {} threads", first.threads);
            }
            _ if learners == 1 => "",
            Some(_) if self.nccl => ", joined by NCCL",
            Some(_) => ", joined by Gloo because NCCL needs a GPU for each",
            None => ", joined by Gloo",
        };
        let ranks = self.seats[self.seats.len() - 1].ranks;
        let each = if ranks > 1 { format!(" of {ranks} ranks each") } else { String::new() };
        format!("{device} processes: rollout servers {}{each}, learners {learners}{link}", count(Role::Rollout))
    }
}

impl Seat {
    pub fn device(&self) -> Device {
        self.gpu.map_or(Device::Cpu, Device::Cuda)
    }

    /// One for each rank.
    pub fn devices(&self) -> Vec<Device> {
        let other = |at: usize| self.other_gpus.get(at).map_or(Device::Cpu, |gpu| Device::Cuda(*gpu));
        [self.device()].into_iter().chain((0..self.ranks - 1).map(other)).collect()
    }
}

impl fmt::Display for Seat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}: threads {}", self.role, self.rank, self.threads)?;
        if self.ranks > 1 {
            write!(f, " in each of {} ranks", self.ranks)?;
        }
        if !self.cores.is_empty() {
            write!(f, ", cores {:?}", self.cores)?;
        }
        self.gpu.map_or(Ok(()), |gpu| write!(f, ", GPU {gpu}"))?;
        self.other_gpus.iter().try_for_each(|gpu| write!(f, " and {gpu}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(toml: &str, cores: usize, gpus: usize) -> Placement {
        Placement::new(
            &Config::from_toml(toml).unwrap(),
            &Machine { cores: (10..10 + cores).collect(), gpus, can_pin: true },
        )
    }

    #[test]
    fn cores_are_pinned_only_when_each_process_can_have_its_own() {
        let shares =
            |toml, cores| place(toml, cores, 0).seats.into_iter().map(|s| (s.threads, s.cores)).collect::<Vec<_>>();
        assert_eq!(shares("rollouts = 2", 4), [(2, vec![10, 11]), (1, vec![12]), (1, vec![13])]);
        assert_eq!(shares("rollouts = 4\nlearners = 2", 2), vec![(1, vec![]); 6]);
        assert_eq!(shares("threads = 3", 4), vec![(3, vec![]); 2]);
        assert_eq!(shares("single_node = true", 4), vec![(4, vec![]); 2]);
    }

    #[test]
    fn a_server_s_ranks_get_gpus_and_cores_of_their_own() {
        let of_servers = |gpus| {
            let seats = place("rollouts = 2\ngpus_per_rollout = 2\nlearners = 2", 6, gpus).seats;
            Vec::from_iter(seats[2..].iter().map(|seat| (seat.gpu.unwrap(), seat.other_gpus[0], seat.cores.clone())))
        };
        assert_eq!(of_servers(8), [(2, 3, vec![12, 13]), (4, 5, vec![14, 15])]);
        assert_eq!(of_servers(3), [(0, 1, vec![12, 13]), (2, 0, vec![14, 15])]);
    }

    #[test]
    fn nccl_is_used_only_with_a_gpu_for_each_learner() {
        for (gpus, nccl, expected) in [
            (8, true, [0, 1, 2, 3, 4, 5]),
            (4, true, [0, 1, 2, 3, 2, 3]),
            (2, true, [0, 1, 0, 1, 0, 1]),
            (1, false, [0; 6]),
        ] {
            let placement = place("rollouts = 4\nlearners = 2", 16, gpus);
            assert_eq!(placement.seats.iter().map(|seat| seat.gpu.unwrap()).collect::<Vec<_>>(), expected);
            assert_eq!(placement.nccl, nccl);
        }
    }
}
