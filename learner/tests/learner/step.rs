//! Whole training steps, on one rank and on several joined by Gloo.

use std::time::Duration;

use stagger_common::records::StepMetrics;
use stagger_common::{Config, Sample};
use stagger_learner::Trainer;
use stagger_model::{Collective, Compute, Rendezvous, Source};
use stagger_proto::wire::{Batch, batch::Entry};
use tch::{Device, Kind, Tensor};

use crate::{FIXTURES, distance, fixture, tensor};

const SETTINGS: &str = "temperature = 0.7\nmax_new_tokens = 100\nlr = 0.02\noptimizer.eps = 0.01\n";

fn batch() -> Batch {
    let sample = |sample: &serde_json::Value| Sample {
        tokens: serde_json::from_value(sample["tokens"].clone()).unwrap(),
        logprobs: serde_json::from_value(sample["logprobs"].clone()).unwrap(),
        reward: sample["reward"].as_f64().unwrap(),
        ..Sample::default()
    };
    let group = |group: &serde_json::Value| Entry {
        prompt: serde_json::from_value(group[0].clone()).unwrap(),
        samples: group[1].as_array().unwrap().iter().map(sample).collect(),
        masked: false,
    };
    Batch { groups: fixture("step")["groups"].as_array().unwrap().iter().map(group).collect() }
}

/// Runs `work` on each rank, in a thread of its own.
fn on_ranks<T: Send>(
    size: usize,
    settings: &str,
    kind: Kind,
    work: impl Fn(&mut Trainer, &Config) -> T + Sync,
) -> Vec<T> {
    let (config, folder) = (Config::from_toml(&format!("{SETTINGS}{settings}")).unwrap(), tempfile::tempdir().unwrap());
    let (device, timeout) = (Device::Cpu, Duration::from_secs(60));
    let rank = |rank| {
        let join = || Collective::join(&Rendezvous { file: folder.path().join("store"), rank, size, device, timeout });
        let collective = if size == 1 { Collective::alone() } else { join().unwrap() };
        let source = Source::open(&format!("{FIXTURES}/qwen2")).unwrap();
        let mut trainer = Trainer::new(&config, &source, Compute { device, kind }, collective).unwrap();
        let result = work(&mut trainer, &config);
        trainer.policy.collective.sum([0.0]).unwrap();
        result
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn weights(trainer: &Trainer) -> Tensor {
    let parameters = trainer.policy.decoder.weights.named().iter();
    Tensor::cat(&parameters.map(|(_, parameter)| parameter.view(-1)).collect::<Vec<_>>(), 0)
}

/// The weights and the metrics after one step, which must be the same on every rank.
fn train(ranks: usize, settings: &str, batch: &Batch) -> (Tensor, StepMetrics) {
    let mut results =
        on_ranks(ranks, settings, Kind::Float, |trainer, _| (trainer.step(batch).unwrap(), weights(trainer)));
    let (metrics, first) = results.remove(0);
    assert!(results.iter().all(|(theirs, weights)| weights.equal(&first) && *theirs == metrics));
    (first, metrics)
}

#[test]
fn epochs_minibatches_and_kl_match_pytorch_in_each_mode_and_aggregation() {
    for expected in fixture("step")["results"].as_array().unwrap() {
        let settings = format!(
            "tis = {}\ntis_cap = 1.5\nkl_beta = 0.1\noptimizer.weight_decay = 0.1\nloss.aggregation = {}\nloss.clip_high = 0.28\n\
             [learner]\nepochs = 2\nminibatches = 2\nmicro_batch_tokens = 80",
            expected["tis"], expected["aggregation"]
        );
        on_ranks(2, &settings, Kind::Float, |trainer, _| {
            let metrics = trainer.step(&batch()).unwrap();
            for (ours, name) in [(metrics.loss, "loss"), (metrics.grad_norm, "grad_norm")] {
                assert!((ours.unwrap() - expected[name].as_f64().unwrap()).abs() < 1e-4, "{name} with {settings}");
            }
            for (name, values) in expected["weights"].as_object().unwrap() {
                let ours = trainer.policy.decoder.weights.named().iter().find(|(own, _)| own == name).unwrap();
                assert!(distance(&ours.1, &tensor(values)) < 1e-5, "{name} with {settings}");
            }
            assert!(metrics.clip_share > Some(0.0) && metrics.kl > Some(0.0));
        });
    }
}

#[test]
fn ranks_micro_batches_recomputing_and_skipping_never_change_the_result() {
    for aggregation in ["token", "sequence", "constant"] {
        let base = format!("loss.aggregation = '{aggregation}'\n");
        let (expected, metrics) = train(1, &base, &batch());
        for (ranks, setting) in [
            (3, ""),
            (1, "learner.micro_batch_tokens = 1"),
            (2, "learner.micro_batch_tokens = 40"),
            (1, "learner.activation_checkpointing = true"),
            (1, "learner.skip_zero_advantage = false"),
        ] {
            let (weights, ours) = train(ranks, &format!("{base}{setting}"), &batch());
            assert!(distance(&weights, &expected) < 1e-6, "{aggregation} on {ranks} ranks with {setting}");
            assert!((ours.grad_norm.unwrap() / metrics.grad_norm.unwrap() - 1.0).abs() < 1e-5);
        }
    }
}

#[test]
fn ranks_with_many_one_and_no_micro_batches_agree_with_one_rank() {
    let mut uneven = batch();
    uneven.groups.truncate(1);
    // The long completion outweighs two ranks' shares, which leaves one rank with nothing.
    uneven.groups[0].samples.remove(2);
    let settings = "learner.micro_batch_tokens = 1";
    assert!(distance(&train(3, settings, &uneven).0, &train(1, settings, &uneven).0) < 1e-6);
    assert!(distance(&train(5, settings, &uneven).0, &train(1, settings, &uneven).0) < 1e-6);
}

#[test]
fn the_order_of_groups_changes_no_baseline() {
    let mut reversed = batch();
    reversed.groups.reverse();
    reversed.groups[0].samples.reverse();
    assert!(distance(&train(1, "", &reversed).0, &train(1, "", &batch()).0) < 1e-6);
}

#[test]
fn masked_samples_leave_the_denominator_too() {
    let (settings, mut more) = ("loss.mask_truncated = true", batch());
    let truncate = |group: &mut Entry| group.samples.iter_mut().for_each(|sample| sample.truncated = true);
    more.groups.extend([more.groups[0].clone(), Entry { masked: true, ..more.groups[2].clone() }]);
    truncate(&mut more.groups[4]);
    assert!(train(1, settings, &more).0.equal(&train(1, settings, &batch()).0));

    more.groups.iter_mut().for_each(truncate);
    let (weights, metrics) = train(2, settings, &more);
    assert!(weights.equal(&on_ranks(1, "", Kind::Float, |trainer, _| self::weights(trainer))[0]));
    assert_eq!((metrics.loss, metrics.grad_norm), (None, Some(0.0)));
}

#[test]
fn a_nan_gradient_on_one_rank_makes_every_rank_skip_the_update() {
    on_ranks(3, "", Kind::Float, |trainer, _| {
        let before = weights(trainer);
        if trainer.policy.collective.rank() == 1 {
            let _ = trainer.policy.gradients.named()[5].1.shallow_clone().fill_(f64::NAN);
        }
        let metrics = trainer.step(&batch()).unwrap();
        assert_eq!((metrics.skipped_updates, metrics.grad_norm, trainer.policy.optimizer.updates), (1, None, 0));
        assert!(weights(trainer).equal(&before));
        assert!(trainer.policy.optimizer.moments.iter().flatten().all(|moment| moment.equal(&moment.zeros_like())));
        assert!(trainer.step(&batch()).unwrap().grad_norm.is_some());
    });
}

#[test]
fn updates_too_small_for_bf16_add_up_in_a_sharded_master_copy() {
    on_ranks(2, "optimizer.max_grad_norm = inf", Kind::BFloat16, |trainer, config| {
        let policy = &mut trainer.policy;
        policy.optimizer.weights.iter_mut().for_each(|master| drop(master.fill_(1.0)));
        for _ in 0..100 {
            policy.gradients.buckets().for_each(|bucket| drop(bucket.shallow_clone().fill_(100.0)));
            policy.update(config, 1e-6).unwrap();
        }
        for (master, bucket) in policy.optimizer.weights.iter().zip(policy.decoder.weights.buckets()) {
            assert_eq!(2 * master.numel(), bucket.numel());
            assert!(distance(master, &(master.ones_like() - 1e-4)) < 5e-6 && bucket.equal(&bucket.ones_like()));
        }
    });
}
