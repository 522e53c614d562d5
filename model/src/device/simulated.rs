//! A CPU under the rules of a GPU, each in its least forgiving form. `--kernels interpreted` runs on it.
//!
//! - Memory that is new or freed holds NaN, and a thread's tensors are counted and may be limited.
//! - While a graph is captured nothing runs, and nothing may pass between the host and the device.
//! - A replay has the addresses and the scalars of the capture. Memory that was freed meanwhile is an error, and what
//!   the graph allocated for itself holds NaN again afterwards.
//! - A copy that is only queued happens when it is waited for. Until then its target holds NaN.

use std::cell::RefCell;
use std::sync::Once;

use anyhow::Result;
use tch::Tensor;

use crate::bridge::simulated::{self, Address, Record};
pub use crate::bridge::simulated::{Memory, memory};

static STARTED: Once = Once::new();

/// The rules hold for the rest of the process.
pub fn start() {
    STARTED.call_once(|| simulated::stagger_simulate_device());
}

pub(crate) fn is_on() -> bool {
    STARTED.is_completed()
}

/// Work that does not go through libtorch's dispatcher, given its tensors.
type Kernel = Box<dyn Fn(&[Tensor]) -> Result<()>>;

struct Launch {
    /// How many of libtorch's calls came before it.
    after: usize,
    tensors: Vec<Address>,
    kernel: Kernel,
}

pub(super) struct Recorded {
    record: Record,
    launches: Vec<Launch>,
}

thread_local! {
    static CAPTURING: RefCell<Option<Recorded>> = const { RefCell::new(None) };
}

pub(crate) fn is_capturing() -> bool {
    CAPTURING.with_borrow(Option::is_some)
}

/// Runs a kernel now or, if a graph is being captured, each time that the graph is replayed.
pub(crate) fn launch(tensors: &[&Tensor], kernel: impl Fn(&[Tensor]) -> Result<()> + 'static) -> Result<()> {
    if !is_capturing() {
        return kernel(&Vec::from_iter(tensors.iter().map(|tensor| tensor.shallow_clone())));
    }
    CAPTURING.with_borrow_mut(|capturing| {
        let Recorded { record, launches } = capturing.as_mut().expect("it was just seen");
        let tensors = tensors.iter().map(|tensor| record.address(tensor)).collect();
        launches.push(Launch { after: record.calls(), tensors, kernel: Box::new(kernel) });
    });
    Ok(())
}

/// Like libtorch on a GPU, it panics.
pub(super) fn refuse_in_capture(what: &str) {
    assert!(!is_capturing(), "{what} while a graph is being captured");
}

impl Recorded {
    pub fn capture(work: &dyn Fn()) -> Result<Self> {
        CAPTURING.set(Some(Self { record: Record::open(), launches: Vec::new() }));
        let result = crate::runtime::guard(|| {
            work();
            Ok(())
        });
        let mut recorded = CAPTURING.take().expect("captures do not nest");
        recorded.record.close();
        result.map(|()| recorded)
    }

    pub fn replay(&self) -> Result<()> {
        let Self { record, launches } = self;
        let mut done = 0;
        for Launch { after, tensors, kernel } in launches {
            (done..*after).try_for_each(|call| record.run(call))?;
            done = *after;
            kernel(&tensors.iter().map(|address| record.tensor(*address)).collect::<Result<Vec<_>>>()?)?;
        }
        (done..record.calls()).try_for_each(|call| record.run(call))?;
        // On a GPU, the graphs that share this memory would write over it.
        record.poison_scratch();
        Ok(())
    }
}
