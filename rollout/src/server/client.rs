//! The gRPC shell around a [`Server`]. Tensors stay on the calling thread; tokio only moves bytes.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use stagger_common::files::read_text;
use stagger_common::{Checker, Config, Order, Report, Version};
use stagger_model::{ModelFiles, Sight, Source};
use stagger_proto::wire::{self, order, report};
use stagger_proto::{Access, Client, PROTOCOL};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};
use tracing::{info, warn};

use super::follower::Fetch;
use super::relay::Relay;
use super::supply::{self, Learners, SILENCE, Supply};
use super::{Server, WAIT};
use crate::engine::runner::Call;
use crate::setup::{Origin, Setup};

const RETRY: Duration = Duration::from_millis(200);

/// What a server decides for itself. All else comes from the learner.
pub struct Host {
    pub rank: u32,
    /// A run of any other model is refused.
    pub model: Option<Source>,
    /// The interpreter for rewards, in place of the learner's.
    pub python: Option<String>,
    /// Whether learners that were interrupted come back by themselves, while nobody would start this server again.
    pub awaits_resume: bool,
}

/// Fits the learner's settings to this server's devices, and starts its other ranks.
type Tune<'a> = &'a mut dyn FnMut(&Config, &ModelFiles) -> Result<Setup>;

/// Works for the learner at `address` until its run is over. A lost connection is made again, starting afresh,
/// unless the learner or its weights stay out of reach for `patience`. `tune` is called each time, before the model is loaded.
pub fn serve(address: &str, access: &Access, host: &Host, patience: Duration, tune: Tune) -> Result<()> {
    let mut starved_since = None;
    loop {
        let runtime = supply::runtime()?;
        let (client, run) = runtime.block_on(join(address, access, patience))?;
        let link = Link { address, access, client };
        let Some(cause) = work(&runtime, link, run, host, tune, &mut || starved_since = None)? else { return Ok(()) };
        ensure!(
            starved_since.get_or_insert_with(Instant::now).elapsed() < patience,
            "this server reaches the learner at {address}, but gets no weights: {cause:#}"
        );
        warn!("lost the learner, and will join again: {cause:#}");
        std::thread::sleep(RETRY);
    }
}

async fn join(address: &str, access: &Access, patience: Duration) -> Result<(Client, wire::Run)> {
    let deadline = Instant::now() + patience;
    let mut said = String::new();
    loop {
        let cause = match stagger_proto::connect(address, access, patience.min(SILENCE)).await {
            Err(error) => {
                let error = anyhow!(error);
                // This is how TLS says that it will not trust the peer, which waiting does not mend.
                let distrust = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::InvalidData;
                if let Some(cause) =
                    error.chain().filter_map(|cause| cause.downcast_ref()).find(|cause| distrust(cause))
                {
                    bail!("cannot trust the learner at {address}: {cause}; check `tls.authority` and `tls.name`");
                }
                error
            }
            Ok(mut client) => match client.describe(wire::DescribeRequest { protocol: PROTOCOL }).await {
                Ok(run) => return Ok((client, run.into_inner())),
                Err(status) if matches!(status.code(), Code::Unauthenticated | Code::FailedPrecondition) => {
                    bail!("the learner at {address} refused this server: {}", status.message())
                }
                Err(status) => anyhow!("{}; if the learner uses TLS, set `tls.authority`", status.message()),
            },
        };
        ensure!(Instant::now() < deadline, "cannot reach the learner at {address}: {}", cause.root_cause());
        if said != cause.root_cause().to_string() {
            said = cause.root_cause().to_string();
            info!("waiting for the learner at {address}: {said}");
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// A connection to the learner.
struct Link<'a> {
    address: &'a str,
    access: &'a Access,
    client: Client,
}

/// Returns why the connection was lost, or nothing when the run is over. An error is this server's own.
fn work(
    runtime: &Runtime,
    link: Link,
    run: wire::Run,
    host: &Host,
    tune: Tune,
    on_weights: &mut dyn FnMut(),
) -> Result<Option<anyhow::Error>> {
    let Link { address, access, client } = link;
    let mut config = Config::from_toml(&run.config)?;
    let epoch = run.epoch;
    let learners = Learners::of(address, &run);
    let files = ModelFiles(run.model_files.into_iter().collect());
    if let Some(own) = &host.model {
        let ours = Source::identity(&own.files, own.fingerprint()?);
        let theirs = Source::identity(&files, run.weights_fingerprint);
        if let Some((part, _)) = ours.iter().find(|part| !theirs.contains(part)) {
            bail!("the learner trains `{}`, which differs from this server's `--model` in its {part}", config.model);
        }
    }
    if config.deterministic {
        // The number of threads changes rounding.
        stagger_model::runtime::start(config.threads, true);
    }
    let _copies = localize_files(&mut config, &run.reward_files, host)?;
    let setup = tune(&config, &files)?;
    let (config, device) = (setup.config.clone(), setup.compute.device);
    let mut server = Server::new(setup, &files, Origin::Learners(&learners), host.rank)?;
    let mut supply = Supply::start(runtime, &learners, access, &server.runner().decoder.weights)?;
    let (model, compute) = (files.architecture()?, server.runner().decoder.compute());
    server.see_with(Sight::new(&model, &files, compute, supply.tower(runtime, epoch, &model)));
    let is_whole = run.holders.is_empty() && server.runner().team.is_none();
    if config.rollout.relay_fanout > 0 && is_whole {
        let fetcher = &mut supply.fetchers[0];
        let relay = Relay { epoch, holding: fetcher.holding.subscribe() };
        let upstream = runtime.block_on(relay.start(address, client.clone(), access, SILENCE));
        fetcher.upstream = upstream.inspect_err(|cause| warn!("cannot relay weights: {cause:#}")).ok().flatten();
        fetcher.relays = true;
    }
    let checker = Checker { config, vocabulary: model.vocabulary as u32 };
    info!("joined epoch {epoch} on {device:?}");

    let (inbox, orders) = mpsc::channel();
    // Never more than the leases held and a status for each turn, so the queue is short.
    let (outbox, reports) = tokio::sync::mpsc::unbounded_channel();
    let mut caller = client.clone();
    let (listener, awaits_resume) = (inbox.clone(), host.awaits_resume);
    runtime.spawn(async move {
        let ended = async {
            listen(
                caller.work(UnboundedReceiverStream::new(reports)).await?.into_inner(),
                epoch,
                &checker,
                awaits_resume,
                &listener,
            )
            .await
        };
        listener.send(ended.await)
    });

    // This rank's share of a version, while it waits for the others'.
    let mut arrived = None;
    loop {
        for report in server.turn()? {
            let kind = match report {
                Report::Status(status) => report::Kind::Status(status.into()),
                Report::Group(group) => report::Kind::Group(group.into()),
                Report::Fetch(version) => {
                    // Several learners or ranks must agree on which is the newest.
                    let version = version.or((!is_whole).then(|| server.latest()));
                    if let Some((team, version)) = server.runner().team.as_mut().zip(version) {
                        team.tell(Call::Fetch(version.0))?;
                    }
                    let fetching = supply.clone().fetch(version, server.latest());
                    let inbox = inbox.clone();
                    runtime.spawn(async move { inbox.send(fetching.await.map(Order::Weights)) });
                    continue;
                }
            };
            // A closed stream shows up in the inbox, with its cause.
            let _ = outbox.send(wire::Report { epoch, kind: Some(kind) });
        }
        let patience = if arrived.is_some() { WAIT } else { server.heartbeat() };
        let first = if server.is_busy() { None } else { orders.recv_timeout(patience).ok() };
        for order in first.into_iter().chain(orders.try_iter()) {
            match order {
                Ok(Order::Stop) => return Ok(None),
                Ok(Order::Weights(own)) => arrived = Some(own),
                Ok(order) => server.receive(order),
                Err(cause) => return Ok(Some(cause)),
            }
        }
        if let Some(own) = arrived.take() {
            match server.runner().team.as_mut().map_or(Ok(Fetch::Arrived), Fetch::of_others)? {
                Fetch::Arrived => {
                    on_weights();
                    server.receive(Order::Weights(own));
                }
                Fetch::Gone => server.receive(Order::Weights(None)),
                Fetch::Failed => return Ok(Some(anyhow!("another rank of this server cannot fetch its weights"))),
                Fetch::UnderWay => arrived = Some(own),
            }
        }
    }
}

/// A Python file is used where it is, beside whatever it imports, if this host has the same. Otherwise the learner's is
/// copied into the folder that is returned.
fn localize_files(config: &mut Config, sources: &HashMap<String, String>, host: &Host) -> Result<Option<TempDir>> {
    let mut copies = None;
    for file in config.servers_files() {
        let is_other =
            |(own, source): (&String, &String)| own == file && read_text(own.as_ref()).ok().as_ref() != Some(source);
        let Some(index) = sources.iter().position(is_other) else { continue };
        let folder = copies.take().map_or_else(tempfile::tempdir, Ok)?;
        let copy = copies.insert(folder).path().join(format!("copy{index}.py"));
        std::fs::write(&copy, &sources[file])?;
        *file = copy.to_string_lossy().into_owned();
    }
    config.rewards.python = host.python.clone().unwrap_or(config.rewards.python.clone());
    Ok(copies)
}

/// Passes orders on, and returns the last: the one to stop.
async fn listen(
    mut stream: Streaming<wire::Order>,
    epoch: u64,
    checker: &Checker,
    awaits_resume: bool,
    inbox: &Sender<Result<Order>>,
) -> Result<Order> {
    loop {
        let order = stream.message().await?.context("the learner closed the stream")?;
        ensure!(order.epoch == epoch, "the learner has started again");
        let order = match order.kind.context("an order is empty")? {
            order::Kind::Lease(lease) => Order::Lease(checker.lease(lease)?),
            order::Kind::Latest(version) => Order::Latest(Version(version)),
            order::Kind::Stop(false) if awaits_resume => bail!("the learners were interrupted"),
            order::Kind::Stop(_) => return Ok(Order::Stop),
        };
        inbox.send(Ok(order)).map_err(|_| anyhow!("the server has stopped"))?;
    }
}
