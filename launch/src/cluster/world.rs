//! This process's place among those that torchrun or Slurm started.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use stagger_common::Config;
use stagger_model::{Compute, Meeting, Mesh, Rendezvous};
use tch::{Cuda, Device};

use crate::job::placement;

#[derive(Debug, PartialEq)]
pub struct World {
    pub rank: usize,
    pub size: usize,
    /// Among the processes of this host.
    pub local_rank: usize,
    pub local_size: usize,
    master: Option<(String, u16)>,
    /// torchrun serves the store itself, and keeps it from one start of the workers to the next.
    uses_agent: bool,
    /// Slurm has already given this process its own cores, and its own GPU.
    own_cores: Option<usize>,
    own_gpu: bool,
    /// Kubernetes gives rank 0 its name only once that pod runs.
    pub is_in_pod: bool,
}

impl World {
    /// With neither's variables, the process is alone.
    pub fn detect() -> Result<Self> {
        Self::from(|name| std::env::var(name).ok())
    }

    fn from(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |names: &[&str], default: usize| {
            let Some((name, text)) = names.iter().find_map(|name| Some((name, variable(name)?))) else {
                return Ok(default);
            };
            // Slurm writes counts for several nodes as `4(x2),3`.
            text.split(['(', ','])
                .next()
                .and_then(|count| count.parse().ok())
                .with_context(|| format!("{name} is {text:?}, and must be a number"))
        };
        // The shell of a batch script or of salloc counts the job's tasks too, though it has started none.
        let is_task = variable("SLURM_PROCID").is_some() && variable("ENVIRONMENT").is_none_or(|kind| kind != "BATCH");
        let (rank, tasks) = (number(&["RANK", "SLURM_PROCID"], 0)?, number(&["SLURM_NTASKS"], 0)?);
        let size =
            number(&["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"], if is_task && tasks > 0 { tasks } else { rank + 1 })?;
        ensure!(rank < size, "this process has rank {rank}, in a world of {size}; check RANK and WORLD_SIZE");
        let port = number(
            &["MASTER_PORT"],
            variable("SLURM_JOB_ID")
                .map_or(Ok(29_500), |_| number(&["SLURM_JOB_ID"], 0).map(|id| 20_000 + id % 5000))?,
        )?;
        let port = u16::try_from(port).ok().filter(|port| *port > 0).context("MASTER_PORT must be from 1 to 65535")?;
        let nodes = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"].into_iter().find_map(&variable);
        let by_slurm = variable("TORCHELASTIC_RUN_ID").is_none();
        let uses_agent = variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
        Ok(Self {
            rank,
            size,
            local_rank: number(&["LOCAL_RANK", "SLURM_LOCALID"], 0)?,
            local_size: number(&["LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE"], 1)?.max(1),
            master: variable("MASTER_ADDR").or(nodes.as_deref().map(first_node)).map(|host| (host, port)),
            uses_agent,
            own_cores: variable("SLURM_CPUS_PER_TASK").filter(|_| by_slurm).and_then(|count| count.parse().ok()),
            own_gpu: by_slurm && variable("SLURM_GPUS_PER_TASK").is_some(),
            is_in_pod: variable("JOB_COMPLETION_INDEX").is_some(),
        })
    }

    /// Whether its processes may be on other hosts.
    pub fn is_spread(&self) -> bool {
        let is_loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        self.master.as_ref().is_some_and(|(host, _)| !is_loopback(host))
    }

    pub fn compute(&self, config: &Config) -> Result<Compute> {
        let compute = crate::job::choose_compute(config)?;
        let own = || Device::Cuda(self.local_rank % Cuda::device_count() as usize);
        Ok(Compute { device: if compute.device.is_cuda() { own() } else { Device::Cpu }, ..compute })
    }

    pub fn threads(&self, config: &Config) -> usize {
        let cores = placement::cores().len();
        let share = self.own_cores.map_or(cores / self.local_size, |own| own.min(cores));
        if config.threads > 0 { config.threads } else { share.max(1) }
    }

    /// How many of this host's processes use the same device as this one, itself included, if each has so many `ranks`.
    pub fn sharing(&self, device: Device, ranks: usize) -> usize {
        match device {
            Device::Cuda(_) if self.own_gpu => 1,
            Device::Cuda(_) => self.local_size.div_ceil((Cuda::device_count() as usize / ranks).max(1)),
            _ => self.local_size,
        }
    }

    /// How many GPUs this process could have to itself.
    pub fn own_gpus(&self) -> usize {
        Cuda::device_count() as usize / if self.own_gpu { 1 } else { self.local_size }
    }

    /// NCCL needs a GPU for each process. If any rank lacks that, all take Gloo as they join.
    pub fn collective_device(&self, device: Device) -> Device {
        if device.is_cuda() && (self.own_gpu || Cuda::device_count() as usize >= self.local_size) {
            device
        } else {
            Device::Cpu
        }
    }

    fn find_master(&self) -> Result<SocketAddr> {
        let (host, port) = self.master.as_ref().context("several learners need MASTER_ADDR, the host of rank 0")?;
        let found = (host.as_str(), *port).to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        found.with_context(|| format!("cannot find the host `{host}`; check MASTER_ADDR"))
    }

    /// The one of this host's that leads to rank 0.
    pub fn own_address(&self) -> Result<IpAddr> {
        if self.size == 1 {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        // Connecting sends nothing, and only chooses the route.
        let master = self.find_master()?;
        let route = UdpSocket::bind((anywhere(master), 0))?;
        route.connect(master).with_context(|| format!("there is no route to {}", master.ip()))?;
        Ok(route.local_addr()?.ip())
    }

    /// Blocks until all ranks have joined, in any order.
    pub fn join(&self, device: Device, timeout: Duration) -> Result<Mesh> {
        if self.size == 1 {
            return Ok(Mesh::alone());
        }
        let (host, port) = self.master.clone().context("several learners need MASTER_ADDR, the host of rank 0")?;
        say!("rank {} of {}: waiting for the others at {host}:{port}", self.rank, self.size);
        let deadline = Instant::now() + timeout;
        let master = loop {
            match self.find_master() {
                Err(_) if self.is_in_pod && Instant::now() < deadline => std::thread::sleep(Duration::from_secs(1)),
                found => break found?,
            }
        };
        let serve = || TcpListener::bind((if self.is_spread() { anywhere(master) } else { master.ip() }, port));
        let listener = (self.rank == 0 && !self.uses_agent).then(serve).transpose();
        let listener = listener.with_context(|| format!("cannot listen on port {port}; set another MASTER_PORT"))?;
        // c10d would wait too, but with a backtrace for each try.
        while listener.is_none() && std::net::TcpStream::connect_timeout(&master, timeout).is_err() {
            ensure!(Instant::now() < deadline, "rank 0 did not appear at {master} within `learner.timeout_s`");
            std::thread::sleep(Duration::from_millis(200));
        }
        let (prefix, own_address) = ("stagger".to_owned(), self.own_address()?);
        let meeting = Meeting::Network { host: master.ip().to_string(), port, prefix, own_address, listener };
        Mesh::join(Rendezvous {
            meeting,
            rank: self.rank,
            size: self.size,
            device: self.collective_device(device),
            timeout,
        })
    }
}

fn anywhere(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Of a list such as `gpu[03-05,09]-ib,cpu1`.
fn first_node(list: &str) -> String {
    let (mut name, mut within, mut skipping) = (String::new(), false, false);
    for c in list.chars() {
        match c {
            '[' | ']' => (within, skipping) = (c == '[', false),
            ',' if !within => break,
            ',' | '-' if within => skipping = true,
            _ if !skipping => name.push(c),
            _ => {}
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn world(variables: &str) -> Result<World> {
        World::from(|name| {
            variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(String::from)
        })
    }

    #[test]
    fn torchrun_s_variables_win_over_those_of_the_slurm_step_around_it() {
        let slurm = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4,3 SLURM_JOB_ID=12 SLURM_STEP_NODELIST=gpu-a[03-05,09]-ib,b1";
        let place = |World { rank, size, local_rank, local_size, master, .. }| {
            (rank, size, local_rank, local_size, master.unwrap())
        };
        assert_eq!(place(world(slurm).unwrap()), (5, 7, 1, 4, ("gpu-a03-ib".into(), 20_012)));
        let both = format!("{slurm} RANK=2 WORLD_SIZE=3 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=99");
        assert_eq!(place(world(&both).unwrap()), (2, 3, 0, 2, ("m".into(), 99)));
        assert_eq!(world("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=4").unwrap().size, 1);
        assert!(world("").unwrap().size == 1 && world("RANK=2 WORLD_SIZE=2").is_err() && world("RANK=x").is_err());
    }
}
