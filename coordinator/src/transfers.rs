//! How a learner answers a request for weights.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use stagger_common::weights::{CHUNK_BYTES, Selection, plain_chunk};
use stagger_common::{Snapshot, Version};
use stagger_proto::Replies;
use stagger_proto::wire::{WeightChunk, WeightsRequest};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// The versions that one learner has on its host: whole, or its own slices of each.
pub(crate) trait Versions: Send + Sync + 'static {
    /// This one, or the newest.
    fn find(&self, version: Option<Version>) -> Option<Arc<Snapshot>>;

    fn count_sent(&self, bytes: usize);
}

/// Weights that never change: under LoRA the base, or a vision tower. They are read from their files for each server, so that no learner keeps a copy.
pub trait Base: Send + Sync {
    fn byte_len(&self) -> usize;

    /// Gives `take` each tensor's bytes in turn, for as long as it says yes.
    fn read(&self, take: &mut dyn FnMut(&[u8]) -> bool) -> anyhow::Result<()>;
}

fn selection_of(request: &WeightsRequest, epoch: u64, held: usize) -> Result<Option<Selection>, Status> {
    if request.epoch != epoch {
        return Err(Status::failed_precondition("the learner has started again"));
    }
    match Selection::from_wire(&request.regions) {
        Ok(Some(selection)) if selection.end() > held => Err(Status::out_of_range("the weights have fewer bytes")),
        checked => checked.map_err(|invalid| Status::invalid_argument(invalid.to_string())),
    }
}

pub(crate) async fn of_version(
    versions: Arc<impl Versions>,
    epoch: u64,
    request: WeightsRequest,
) -> Result<Replies<WeightChunk>, Status> {
    let wanted = versions.find(request.version.map(Version));
    let base = request.base_version.and_then(|base| versions.find(Some(Version(base))));
    // The first request for a version waits for its copy from the device.
    let arrive = move || wanted.inspect(|snapshot| _ = snapshot.bytes());
    let wanted = tokio::task::spawn_blocking(arrive).await.map_err(|_| Status::aborted("the run is over"))?;
    let selection = selection_of(&request, epoch, wanted.as_ref().map_or(usize::MAX, |own| own.bytes().len()))?;
    let chunks = wanted.ok_or_else(|| Status::not_found("that version is not kept"))?.chunks(epoch, base, selection);
    Ok(Box::pin(tokio_stream::iter(chunks.inspect(move |chunk| versions.count_sent(chunk.data.len())).map(Ok))))
}

/// `sent` hears of each chunk.
pub(crate) fn of_base(
    base: Arc<dyn Base>,
    epoch: u64,
    request: &WeightsRequest,
    sent: impl Fn() + Send + 'static,
) -> Result<Replies<WeightChunk>, Status> {
    let selection = selection_of(request, epoch, base.byte_len())?.unwrap_or_else(|| Selection::all(base.byte_len()));
    let (sender, chunks) = tokio::sync::mpsc::channel(4);
    std::thread::spawn(move || {
        let (mut read, mut offset, mut waiting) = (0, 0, BytesMut::new());
        let mut send = |data: Bytes| {
            sent();
            offset += data.len();
            sender.blocking_send(Ok(plain_chunk(epoch, selection.len(), offset - data.len(), data))).is_ok()
        };
        let result = base.read(&mut |tensor| {
            let mut own = Selection::default();
            own.extend_within(&selection, read..read + tensor.len(), 0);
            read += tensor.len();
            own.runs(0..own.len()).flat_map(|run| tensor[run].chunks(CHUNK_BYTES)).all(|bytes| {
                waiting.extend_from_slice(bytes);
                waiting.len() < CHUNK_BYTES || send(waiting.split().freeze())
            })
        });
        match result {
            Ok(()) => _ = send(waiting.freeze()),
            Err(cause) => _ = sender.blocking_send(Err(Status::internal(format!("{cause:#}")))),
        }
    });
    Ok(Box::pin(ReceiverStream::new(chunks)))
}
