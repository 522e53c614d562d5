//! Learner 0's gRPC service: checks what arrives, and hands it to the coordinator.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use stagger_common::files::read_text;
use stagger_common::messages::Invalid;
use stagger_common::{Checker, Config, Order, Report};
use stagger_proto::wire::{self, learner_server::Learner, order, report};
use stagger_proto::{Access, PROTOCOL, RELAY_HEADERS, Replies};
use tokio::runtime::Runtime;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::{error, warn};

use crate::Coordinator;
use crate::relays::Relays;
use crate::transfers::{self, Base, Versions};

/// What a rollout server is told of the model, so that it reads no file.
#[derive(Default)]
pub struct ServedModel {
    /// Its config and tokenizer files, by name.
    pub files: BTreeMap<String, Bytes>,
    pub vocabulary: u32,
    /// Of its starting weights.
    pub fingerprint: u64,
    pub frozen: Option<Arc<dyn Base>>,
    pub tower: Option<Arc<dyn Base>>,
    /// Differs for each start of the learners.
    pub epoch: u64,
    /// If the weights are sharded, where the other learners serve their slices, and the token that they take.
    pub holders: Vec<String>,
    pub holders_token: String,
}

pub(crate) fn runtime(config: &Config) -> Result<Runtime> {
    // A transfer may wait on one of these threads for its next chunk to be encoded.
    let threads = (config.rollouts + 1).min(8);
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?)
}

#[derive(Clone)]
pub struct Service {
    coordinator: Arc<Coordinator>,
    checker: Arc<Checker>,
    run: Arc<wire::Run>,
    frozen: Option<Arc<dyn Base>>,
    tower: Option<Arc<dyn Base>>,
    epoch: u64,
    relays: Arc<Mutex<Relays>>,
}

impl Service {
    /// Serves on threads of its own, until the runtime that is returned is dropped.
    pub fn start(
        coordinator: Arc<Coordinator>,
        ServedModel { files, vocabulary, fingerprint, frozen, tower, epoch, holders, holders_token }: ServedModel,
        listener: TcpListener,
        access: Access,
    ) -> Result<Runtime> {
        let config = coordinator.config.clone();
        let patience = Duration::from_secs_f64(config.rollout.lease_timeout_s);
        let runtime = runtime(&config)?;
        let checker = Arc::new(Checker { config, vocabulary });
        let mut run = wire::Run {
            epoch,
            config: checker.config.to_toml(),
            model_files: files.into_iter().collect(),
            weights_fingerprint: fingerprint,
            holders,
            holders_token,
            ..wire::Run::default()
        };
        for item in checker.config.reward.functions().chain(checker.config.programs().into_iter().map(|(_, item)| item))
        {
            if !stagger_common::config::PythonItem::is_module(&item.file) {
                run.reward_files.insert(item.file.clone(), read_text(item.file.as_ref())?);
            }
        }
        let service = Self { coordinator, checker, run: Arc::new(run), frozen, tower, epoch, relays: Arc::default() };
        runtime.spawn(async move {
            if let Err(cause) = stagger_proto::serve(listener, service, access, patience).await {
                error!("the gRPC service failed: {cause}");
            }
        });
        Ok(runtime)
    }

    fn check(&self, report: wire::Report) -> Result<Report, Invalid> {
        match report.kind {
            _ if report.epoch != self.epoch => Err(Invalid("it is meant for another start of the learner".into())),
            Some(report::Kind::Status(status)) => self.checker.status(status).map(Report::Status),
            Some(report::Kind::Group(group)) => self.checker.group(group).map(Report::Group),
            None => Err(Invalid("a report is empty".into())),
        }
    }
}

#[tonic::async_trait]
impl Learner for Service {
    type WorkStream = Replies<wire::Order>;
    type WeightsStream = Replies<wire::WeightChunk>;

    async fn describe(&self, request: Request<wire::DescribeRequest>) -> Result<Response<wire::Run>, Status> {
        let theirs = request.get_ref().protocol;
        if theirs != PROTOCOL {
            let message = format!("it speaks protocol {PROTOCOL}, not {theirs}; use one release for both roles");
            return Err(Status::failed_precondition(message));
        }
        let [offer, answer] = RELAY_HEADERS;
        let Some(address) = request.metadata().get(offer).and_then(|text| text.to_str().ok()?.parse().ok()) else {
            return Ok(Response::new((*self.run).clone()));
        };
        let mut response = Response::new(wire::Run { epoch: self.epoch, ..wire::Run::default() });
        let fanout = self.checker.config.rollout.relay_fanout;
        if let Some(upstream) = self.relays.lock().unwrap_or_else(PoisonError::into_inner).add(address, fanout) {
            response.metadata_mut().insert(answer, upstream.to_string().parse().expect("an address is plain text"));
        }
        Ok(response)
    }

    async fn get_status(&self, _: Request<wire::StatusRequest>) -> Result<Response<wire::RunStatus>, Status> {
        Ok(Response::new(self.coordinator.status()))
    }

    async fn work(&self, request: Request<Streaming<wire::Report>>) -> Result<Response<Self::WorkStream>, Status> {
        let (service, mut reports, epoch) = (self.clone(), request.into_inner(), self.epoch);
        let (id, orders) = self.coordinator.join();
        let listener = tokio::spawn(async move {
            let listen = async {
                while let Some(report) = reports.message().await? {
                    let accepted = service.check(report).and_then(|report| service.coordinator.report(id, report));
                    accepted.map_err(|invalid| Status::invalid_argument(invalid.to_string()))?;
                }
                Ok::<_, Status>(())
            };
            let ended = listen.await;
            service.coordinator.leave(id);
            ended.inspect_err(|status| warn!("dropped a rollout server: {}", status.message()))
        });
        let coordinator = self.coordinator.clone();
        let orders = UnboundedReceiverStream::new(orders).filter_map(move |order| {
            let kind = match order {
                Order::Lease(lease) => order::Kind::Lease(lease.into()),
                Order::Latest(version) => order::Kind::Latest(version.0),
                Order::Stop => order::Kind::Stop(coordinator.is_over()),
                Order::Weights(_) => return None,
            };
            Some(Ok(wire::Order { epoch, kind: Some(kind) }))
        });
        // The orders end when the server leaves. If it was refused, it is then told why.
        let verdict =
            tokio_stream::once(listener).then(|listener| listener).filter_map(|ended| ended.ok()?.err().map(Err));
        Ok(Response::new(Box::pin(orders.chain(verdict))))
    }

    async fn weights(&self, request: Request<wire::WeightsRequest>) -> Result<Response<Self::WeightsStream>, Status> {
        let (request, coordinator) = (request.into_inner(), self.coordinator.clone());
        let chunks = if request.frozen || request.tower {
            let (base, name) =
                if request.tower { (&self.tower, "vision tower") } else { (&self.frozen, "frozen base") };
            let base = base.clone().ok_or_else(|| Status::not_found(format!("this run has no {name}")))?;
            transfers::of_base(base, self.epoch, &request, move || coordinator.count_sent(0))
        } else {
            transfers::of_version(coordinator, self.epoch, request).await
        };
        chunks.map(Response::new)
    }
}
