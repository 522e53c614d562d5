//! The simulated device shows each kind of fault that only a GPU would otherwise show.

use std::cell::{Cell, RefCell};

use tch::{Device, Kind, Tensor};

use super::*;
use crate::runtime::{guard, limit_memory};

fn floats(values: &[f32]) -> Tensor {
    simulated::start();
    Tensor::from_slice(values)
}

fn capture(work: impl Fn()) -> anyhow::Result<Graph> {
    Graph::capture(Device::Cpu, None, &work)
}

#[test]
fn a_capture_runs_its_work_once_and_each_replay_once_more_on_the_inputs_of_the_moment() {
    let (total, input, order) = (floats(&[0.0, 0.0]), floats(&[1.0, 2.0]), Tensor::from_slice(&[1i64, 0]));
    let graph =
        capture(|| drop(total.shallow_clone().g_add_(&(&input * 10.0).index_select(0, &(&order * 1))))).unwrap();
    assert_eq!(download::<f32>(&total), [20.0, 10.0]);
    input.shallow_clone().copy_(&floats(&[3.0, 4.0]));
    graph.replay().unwrap();
    assert_eq!(download::<f32>(&total), [60.0, 40.0]);
}

#[test]
fn a_replay_keeps_the_lengths_and_the_scalars_of_its_capture() {
    let (out, input, length) = (floats(&[0.0]), floats(&[1.0, 2.0, 4.0]), Cell::new(2));
    let graph = capture(|| {
        out.shallow_clone().copy_(&(input.narrow(0, 0, length.get()).sum(Kind::Float) / length.get() as f64));
    });
    length.set(3);
    graph.unwrap().replay().unwrap();
    assert_eq!(download::<f32>(&out), [1.5]);
}

#[test]
fn a_buffer_that_is_freed_while_a_graph_holds_it_is_an_error() {
    let (out, input) = (floats(&[0.0]), RefCell::new(floats(&[1.0])));
    let of_libtorch = capture(|| out.shallow_clone().copy_(&input.borrow())).unwrap();
    let of_kernel = capture(|| simulated::launch(&[&input.borrow()], |_| Ok(())).unwrap()).unwrap();
    drop(input.replace(floats(&[2.0])));
    for graph in [of_libtorch, of_kernel] {
        assert_eq!(graph.replay().unwrap_err().to_string(), "a graph uses memory that has been freed");
    }
}

#[test]
fn memory_that_is_new_or_was_a_graph_s_scratch_holds_nan() {
    let (input, kept) = (floats(&[1.0]), RefCell::new(Tensor::new()));
    capture(|| drop(kept.replace(&input + 1.0))).unwrap().replay().unwrap();
    let new = [Kind::Float, Kind::BFloat16].map(|kind| Tensor::empty([3], (kind, Device::Cpu)));
    assert!(new.iter().chain([&*kept.borrow()]).all(|tensor| tensor.isnan().all().int64_value(&[]) == 1));
}

#[test]
fn nothing_passes_between_the_host_and_the_device_during_a_capture() {
    let x = floats(&[1.0, 0.0]);
    let faults: [&dyn Fn(); 6] = [
        &|| _ = x.double_value(&[0]),
        &|| drop(x.nonzero()),
        &|| drop(x.index(&[Some(x.gt(0.5))])),
        &|| drop(download::<f32>(&x)),
        &|| drop(Arriving::start(&x)),
        &|| drop(upload(&x, Device::Cpu)),
    ];
    for fault in faults {
        let error = format!("{:#}", capture(fault).err().unwrap());
        assert!(error.contains("while a graph is being captured"), "{error}");
    }
    assert_eq!(download::<f32>(&(x + 1.0)), [2.0, 1.0]);
}

#[test]
fn a_download_has_the_values_from_when_it_was_queued() {
    let mut x = floats(&[1.0, 2.0]);
    let arriving = Arriving::start(&x);
    let _ = x.zero_();
    assert_eq!(arriving.wait::<f32>(), [1.0, 2.0]);
}

#[test]
fn bytes_of_any_length_pass_through_the_two_stages_unchanged() {
    simulated::start();
    for length in [1, 2, 5, 6, 4097] {
        let bytes = Vec::from_iter((0..length).map(|index| (index % 251) as u8));
        let (tensor, mut back) = (Tensor::empty([length as i64], (Kind::Uint8, Device::Cpu)), vec![0; length]);
        copy_in(&tensor, &bytes);
        copy_out(&tensor, &mut back);
        assert!(download::<u8>(&tensor) == bytes && back == bytes, "{length}");
    }
}

#[test]
fn a_thread_s_tensors_are_counted_and_held_to_its_limit() {
    simulated::start();
    let bytes = |count: i64| guard(|| Ok(Tensor::empty([count], (Kind::Uint8, Device::Cpu))));
    let before = simulated::memory().live;
    limit_memory(Device::Cpu, before as u64 + 1000).unwrap();
    let kept = bytes(600).unwrap();
    drop(bytes(400).unwrap());
    assert!(bytes(401).unwrap_err().to_string().contains("out of memory"));
    let simulated::Memory { live, peak } = simulated::memory();
    assert_eq!((live - before, peak - before), (kept.numel() as i64, 1000));
    limit_memory(Device::Cpu, u64::MAX).unwrap();
}
