//! Work that is recorded once, and then queued whole with one call.

use anyhow::{Context, Result, ensure};
use tch::Device;

use super::simulated::{self, Recorded};
use crate::bridge::CudaGraph;
use crate::trace;

/// It reads and writes the same addresses, with the same scalars, on every replay.
pub struct Graph(Form);

enum Form {
    Cuda(CudaGraph),
    Simulated(Recorded),
}

impl Graph {
    /// **Runs `work` once**, so that libraries set up what they must, and then records it without running it. So its
    /// inputs must be such that running it changes nothing that matters.
    ///
    /// It must never read from the device, and must keep no tensor that it makes, since a `sibling` uses the same
    /// scratch memory.
    pub fn capture(device: Device, sibling: Option<&Self>, work: &dyn Fn()) -> Result<Self> {
        let form = if let Device::Cuda(gpu) = device {
            let sibling = sibling.and_then(|Self(form)| if let Form::Cuda(graph) = form { Some(graph) } else { None });
            CudaGraph::capture(gpu, sibling, work).map(Form::Cuda)
        } else {
            ensure!(simulated::is_on(), "only a GPU has graphs");
            work();
            Recorded::capture(work).map(Form::Simulated)
        };
        form.map(Self).context("cannot capture a CUDA graph; set `rollout.cuda_graphs=false`")
    }

    /// Every tensor that the work used from outside must still be alive.
    pub fn replay(&self) -> Result<()> {
        trace::as_one("graph", || match &self.0 {
            Form::Cuda(graph) => graph.replay(),
            Form::Simulated(recorded) => recorded.replay(),
        })
    }
}
