//! Lists what a piece of work would ask of a GPU, on any device, so that tests can count launches and waits.

use std::cell::RefCell;

use crate::bridge;

/// The name of each call that makes the host wait for the device.
pub const WAIT: &str = "wait";
/// And of each collective between devices.
pub const COLLECTIVE: &str = "collective";

/// libtorch's calls that read a value, or a size that depends on values.
const READS: [&str; 5] = ["_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"];

/// Those that launch nothing by themselves. What they call in turn still counts.
const FREE: [&str; 26] = [
    "_reshape_alias",
    "_unsafe_view",
    "alias",
    "as_strided",
    "chunk",
    "contiguous",
    "detach",
    "empty",
    "empty_like",
    "empty_strided",
    "expand",
    "flatten",
    "narrow",
    "numpy_T",
    "reshape",
    "select",
    "slice",
    "split",
    "squeeze",
    "t",
    "to",
    "transpose",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
];

#[derive(Default)]
struct Trace {
    calls: Vec<String>,
    /// For each call that is under way, whether it or one around it has been listed.
    listed: Vec<bool>,
    /// Within a stand-in, nothing counts.
    stand_ins: usize,
}

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

/// The name of each kernel and each libtorch call that `work` launches on this thread, and [`WAIT`] for each wait.
pub fn calls(work: impl FnOnce()) -> Vec<String> {
    TRACE.set(Some(Trace::default()));
    bridge::observe_calls(work);
    TRACE.take().map(|trace| trace.calls).unwrap_or_default()
}

/// Runs `work`, which on a GPU is a single call, however it is done here.
pub(crate) fn as_one<T>(name: &str, work: impl FnOnce() -> T) -> T {
    with_trace(|trace| {
        trace.calls.extend((trace.stand_ins == 0).then(|| name.into()));
        trace.stand_ins += 1;
    });
    let result = work();
    with_trace(|trace| trace.stand_ins -= 1);
    result
}

fn with_trace(change: impl FnOnce(&mut Trace)) {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(change));
}

pub(crate) fn enter(name: &str) {
    with_trace(|trace| {
        let within_listed = trace.stand_ins > 0 || trace.listed.last() == Some(&true);
        let name = name.strip_prefix("aten::").filter(|name| !FREE.contains(name));
        match name {
            Some(name) if READS.contains(&name) && trace.stand_ins == 0 => trace.calls.push(WAIT.into()),
            Some(name) if !within_listed => trace.calls.push(name.into()),
            _ => {}
        }
        trace.listed.push(within_listed || name.is_some());
    });
}

pub(crate) fn leave() {
    with_trace(|trace| _ = trace.listed.pop());
}
