//! The service of a process that has weights to give, and is not learner 0.

use std::pin::Pin;

use tokio_stream::Stream;
use tonic::{Request, Response, Status, Streaming};

use crate::wire::{self, learner_server::Learner};

pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Answers `Weights` with this function, and refuses every other call.
pub struct OnlyWeights<F>(pub F);

fn refusal<T>() -> Result<T, Status> {
    Err(Status::unimplemented("this process only serves weights; ask learner 0"))
}

#[tonic::async_trait]
impl<F, Answer> Learner for OnlyWeights<F>
where
    F: Fn(wire::WeightsRequest) -> Answer + Send + Sync + 'static,
    Answer: Future<Output = Result<Replies<wire::WeightChunk>, Status>> + Send,
{
    type WorkStream = Replies<wire::Order>;
    type WeightsStream = Replies<wire::WeightChunk>;

    async fn weights(&self, request: Request<wire::WeightsRequest>) -> Result<Response<Self::WeightsStream>, Status> {
        self.0(request.into_inner()).await.map(Response::new)
    }

    async fn describe(&self, _: Request<wire::DescribeRequest>) -> Result<Response<wire::Run>, Status> {
        refusal()
    }

    async fn get_status(&self, _: Request<wire::StatusRequest>) -> Result<Response<wire::RunStatus>, Status> {
        refusal()
    }

    async fn work(&self, _: Request<Streaming<wire::Report>>) -> Result<Response<Self::WorkStream>, Status> {
        refusal()
    }
}
