//! Whole training steps, on one rank and on several joined by Gloo.

use std::sync::Arc;
use std::time::Duration;

use stagger_common::config::Algo;
use stagger_common::records::StepMetrics;
use stagger_common::{Batch, Content};
use stagger_common::{Config, Snapshot, Trajectory, TrajectoryGroup, Version};
use stagger_learner::Trainer;
use stagger_model::{
    Buckets, Compute, Holding, Meeting, Mesh, Parts, Rendezvous, Source, Values, Weights, copy_out, runtime, simulated,
    trace,
};
use tch::{Device, Kind, Tensor};

use crate::{FIXTURES, config_of, distance, fixture};

const SETTINGS: &str = "temperature = 0.7\nmax_new_tokens = 70\nlr = 0.005\noptimizer.eps = 0.01\n";

fn sampled(content: Content, reward: f64) -> Trajectory {
    let mut sample = Trajectory::new(Content { versions: vec![0; content.logprobs.len()], ..content }).unwrap();
    sample.reward = Some(reward);
    sample
}

fn batch() -> Batch {
    let sample = |sample: &serde_json::Value| {
        let tokens = serde_json::from_value(sample["tokens"].clone()).unwrap();
        let logprobs = serde_json::from_value(sample["logprobs"].clone()).unwrap();
        sampled(Content { tokens, logprobs, ..Content::default() }, sample["reward"].as_f64().unwrap())
    };
    let group = |group: &serde_json::Value| TrajectoryGroup {
        prompt: serde_json::from_value(group[0].clone()).unwrap(),
        samples: group[1].as_array().unwrap().iter().map(sample).collect(),
        ..TrajectoryGroup::default()
    };
    Batch { groups: fixture("batch").as_array().unwrap().iter().map(group).collect(), ..Batch::default() }
}

/// Runs `work` on each rank, in a thread of its own.
fn on_ranks<T: Send>(
    size: usize,
    settings: &str,
    kind: Kind,
    work: impl Fn(&mut Trainer, &Config) -> T + Sync,
) -> Vec<T> {
    let (config, folder) = (config_of(&format!("{SETTINGS}{settings}")), tempfile::tempdir().unwrap());
    let (device, timeout) = (Device::Cpu, Duration::from_secs(60));
    let rank = |rank| {
        let join = || {
            Mesh::join(Rendezvous { meeting: Meeting::File(folder.path().join("store")), rank, size, device, timeout })
        };
        let mesh = if size == 1 { Mesh::alone() } else { join().unwrap() };
        let model = if config.model == Source::TINY { "qwen2" } else { &config.model };
        let source = Source::open(&format!("{FIXTURES}/{model}")).unwrap();
        let source = if config.algo == Algo::RewardModel { source.into_scorer().unwrap() } else { source };
        let mut trainer = Trainer::new(&config, &source, Compute { device, kind }, mesh).unwrap();
        let result = work(&mut trainer, &config);
        trainer.mesh.sum([0.0]).unwrap();
        result
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn joined(buckets: &Buckets) -> Tensor {
    Tensor::cat(&Vec::from_iter(buckets.named().map(|(_, parameter)| parameter.view(-1))), 0)
}

fn weights(trainer: &Trainer) -> Tensor {
    joined(&trainer.policy.decoder.weights.trained)
}

/// What a version must hold: the named tensors, end to end.
fn bytes(buckets: &Buckets, kind: Kind) -> Vec<u8> {
    let values = joined(buckets).to_kind(kind);
    let mut bytes = vec![0; values.numel() * kind.elt_size_in_bytes()];
    copy_out(&values, &mut bytes);
    bytes
}

fn publish(trainer: &mut Trainer) -> Snapshot {
    trainer.publish().unwrap()
}

/// The weights and the metrics after one step, which must be the same on every rank.
fn train(ranks: usize, settings: &str, batch: &Batch) -> (Tensor, StepMetrics) {
    let mut results =
        on_ranks(ranks, settings, Kind::Float, |trainer, _| (trainer.step(batch).unwrap(), weights(trainer)));
    let (metrics, first) = results.remove(0);
    assert!(results.iter().all(|(theirs, weights)| weights.equal(&first) && *theirs == metrics));
    (first, metrics)
}

/// The batch's completions as supervised rows: answers to imitate, or whole texts ranked in their order.
fn supervised(algo: Algo) -> Vec<TrajectoryGroup> {
    let ranking = |group: &TrajectoryGroup| TrajectoryGroup::to_rank(&Vec::from_iter(group.whole_texts()));
    if algo == Algo::RewardModel { batch().groups.iter().map(ranking).collect() } else { batch().groups }
}

#[test]
fn two_steps_of_every_algorithm_on_two_ranks_match_pytorch() {
    match_pytorch(&fixture("steps"), &batch(), "micro_batch_tokens = 80");
}

#[test]
fn the_losses_on_episodes_with_rewritten_histories_match_pytorch_turn_by_turn() {
    let stored = fixture("episodes");
    let list = |value: &serde_json::Value| value.as_array().unwrap().clone();
    let ids = |value: &serde_json::Value| serde_json::from_value::<Vec<u32>>(value.clone()).unwrap();
    let episode = |played: &serde_json::Value| {
        let mut sample = Content::default();
        for part in list(&played["turns"]).chunk_by(|_, next| next["is_rewritten"] == false) {
            let (mut tokens, mut observed) = (Vec::new(), Vec::new());
            for turn in part {
                observed.push(tokens.len()..ids(&turn["given"]).len());
                tokens = [ids(&turn["given"]), ids(&turn["sampled"])].concat();
                sample.logprobs.extend(list(&turn["logprobs"]).iter().map(|value| value.as_f64().unwrap() as f32));
            }
            sample.push_part(&tokens, observed);
        }
        let mut sample = sampled(sample, played["reward"].as_f64().unwrap());
        sample.episode = Some(Default::default());
        sample
    };
    let group =
        |group: &serde_json::Value| TrajectoryGroup::of_samples(&[], &[], list(group).iter().map(episode).collect());
    let groups: Vec<_> = list(&stored["batch"]).iter().map(group).collect();
    assert!(groups[0].prompt.len() > 1 && groups[3].prompt.is_empty());
    assert!(groups.iter().all(|group| group.samples.iter().any(|sample| !sample.restarts.is_empty())));
    let pieces = |sample: &Trajectory| Parts::in_pieces(sample, 1, 999).len();
    assert!(groups.iter().flat_map(|group| &group.samples).any(|sample| pieces(sample) > 1));
    let batch = Batch { groups, ..Batch::default() };
    // With the second, episodes go through in pieces.
    for passes in ["micro_batch_tokens = 80", "micro_batch_tokens = 1"] {
        match_pytorch(&stored["cases"], &batch, passes);
    }
}

fn match_pytorch(cases: &serde_json::Value, batch: &Batch, passes: &str) {
    let wave = |like: &Tensor| Tensor::arange(like.numel() as i64, (Kind::Double, Device::Cpu)).cos();
    let common = "tis_cap = 1.5\noptimizer.weight_decay = 0.1\ncritic = {lr = 0.01, clip = 0.05}";
    let common = format!("{common}\nlearner = {{epochs = 2, minibatches = 2, {passes}}}");
    for case in cases.as_array().unwrap() {
        let settings = case["settings"].as_str().unwrap();
        on_ranks(2, &format!("{settings}\n{common}"), Kind::Float, |trainer, config| {
            for (_, adapter) in
                trainer.policy.decoder.weights.trained.named().filter(|(name, _)| name.contains("lora_A"))
            {
                adapter.shallow_clone().copy_(&(wave(&adapter).view_as(&adapter) * 0.2));
            }
            let taught = config.algo.is_supervised() || !config.pretrain.data.is_empty();
            let batch =
                Batch { supervised: if taught { supervised(config.algo) } else { Vec::new() }, ..batch.clone() };
            let check = |name: &str, ours: f64, theirs: &serde_json::Value| {
                assert!(
                    (ours - theirs.as_f64().unwrap()).abs() < 1e-4,
                    "{name} is {ours}, not {theirs}, with {settings}"
                );
            };
            for expected in case["steps"].as_array().unwrap() {
                let metrics = serde_json::to_value(trainer.step(&batch).unwrap()).unwrap();
                expected
                    .as_object()
                    .unwrap()
                    .iter()
                    .for_each(|(name, theirs)| check(name, metrics[name].as_f64().unwrap(), theirs));
            }
            assert_eq!(case["models"].as_array().unwrap().len(), 1 + trainer.critic.iter().count(), "{settings}");
            for (index, model) in [&trainer.policy].into_iter().chain(&trainer.critic).enumerate() {
                for (name, ours) in model.decoder.weights.trained.named() {
                    check(
                        name,
                        ours.to_kind(Kind::Double).view(-1).dot(&wave(&ours)).double_value(&[]),
                        &case["models"][index][name],
                    );
                }
            }
        });
    }
}

#[test]
fn every_sharding_gives_the_whole_weights_even_where_a_rank_has_no_samples_or_fewer_passes() {
    let mut lopsided = batch();
    lopsided.groups.truncate(1);
    lopsided.groups[0].samples.drain(..2);
    let algorithms = ["kl_beta = 0.2", "algo = 'ppo'\nkl_beta = 0.2", "algo = 'sft'"];
    let algorithms = algorithms.map(|own| [own.to_owned(), format!("{own}\nlora_rank = 3")]).concat();
    // The first has a tied embedding, and the second an output layer of its own.
    for (model, algorithm) in
        ["qwen2", "qwen3"].into_iter().flat_map(|model| algorithms.iter().map(move |own| (model, own)))
    {
        let after = |ranks: usize, layout: &str| {
            let settings = format!("model = '{model}'\n{algorithm}\nlearner = {{micro_batch_tokens = 40, {layout}}}");
            let results = on_ranks(ranks, &settings, Kind::Float, |trainer, config| {
                for batch in [batch(), lopsided.clone(), batch()] {
                    let supervised = if config.algo.is_supervised() { batch.groups.clone() } else { Vec::new() };
                    trainer.step(&Batch { supervised, ..batch }).unwrap();
                }
                let (own, trained) = (trainer.publish(), &trainer.policy.decoder.weights.trained);
                let own = own.map(Arc::new).or_else(|| trainer.shelf.keep(Version(3), &[Version(3)]).pop());
                own.map(|own| (trained.ranges_of(trained.holder(), Kind::Float), own.bytes().to_vec()))
            });
            // The version, from what each rank published of it.
            let mut whole = vec![0; results.iter().flatten().map(|(_, own)| own.len()).sum()];
            for (ranges, own) in results.into_iter().flatten() {
                ranges.into_iter().flatten().zip(own).for_each(|(place, byte)| whole[place] = byte);
            }
            Tensor::from_slice::<u8>(&whole).view_dtype(Kind::Float)
        };
        let expected = after(1, "shard = 'optimizer'");
        for (ranks, layout) in [
            (2, "shard = 'parameters'"),
            (3, "shard = 'parameters', activation_checkpointing = true"),
            (4, "shard = 'parameters', offload_optimizer = true"),
            (2, "offload_optimizer = true"),
        ] {
            assert!(
                after(ranks, layout).allclose(&expected, 0.0, 1e-5, false),
                "{model}, {algorithm}, {ranks} ranks, {layout}"
            );
        }
    }
}

#[test]
fn observed_tokens_are_context_and_nothing_else() {
    // The same tokens are trained either way: as two spans of one trajectory, or as two completions.
    let (mut joined, mut apart) = (Batch::default(), Batch::default());
    for TrajectoryGroup { prompt, samples, .. } in batch().groups {
        let Some(whole) = samples.into_iter().find(|sample| sample.tokens.len() >= 8) else { continue };
        let spans = [0..2, 5..whole.tokens.len()];
        let group = |prompt, sample| TrajectoryGroup { prompt, samples: vec![sample], ..TrajectoryGroup::default() };
        for span in spans.clone() {
            let (tokens, logprobs) = (whole.tokens[span.clone()].to_vec(), whole.logprobs[span.clone()].to_vec());
            let context = [&prompt[..], &whole.tokens[..span.start]].concat();
            apart.groups.push(group(context, sampled(Content { tokens, logprobs, ..Content::default() }, 0.5)));
        }
        let logprobs = spans.iter().flat_map(|span| whole.logprobs[span.clone()].to_vec()).collect();
        let both = sampled(
            Content { logprobs, ..Trajectory::with_trained_spans(whole.tokens.clone(), spans).into_content() },
            0.5,
        );
        joined.groups.push(group(prompt, both));
    }
    for batch in [&mut joined, &mut apart] {
        batch.supervised = batch.groups.clone();
    }
    for settings in ["kl_beta = 0.1\nadvantage = {baseline = 'none', divide_by_std = false}", "algo = 'sft'"] {
        let ((ours, metrics), (expected, theirs)) = (train(2, settings, &joined), train(1, settings, &apart));
        assert!(distance(&ours, &expected) < 1e-6 && metrics.grad_norm > Some(0.0), "{settings}");
        assert!((metrics.loss.unwrap() - theirs.loss.unwrap()).abs() < 1e-5, "{settings}");
        let rows = joined.groups.iter().map(|group| group.prompt.len() + group.samples[0].tokens.len() - 1);
        let passes = if settings.contains("sft") { 1 } else { 2 };
        assert_eq!(metrics.computed_tokens as usize, passes * rows.sum::<usize>(), "each token is computed once");
    }
}

#[test]
fn an_unscored_sample_is_in_no_baseline_and_gives_no_gradient() {
    let (mut with, mut without) = (batch(), batch());
    with.groups[0].samples[2].reward = None;
    without.groups[0].samples.remove(2);
    assert!(
        train(1, "", &with).0.equal(&train(1, "", &without).0)
            && !train(1, "", &with).0.equal(&train(1, "", &batch()).0)
    );
}

#[test]
fn only_the_critic_learns_while_it_warms_up() {
    on_ranks(1, "algo = 'ppo'\ncritic.warmup_steps = 1\ncritic.lr = 0.01", Kind::Float, |trainer, _| {
        let (before, first) = (weights(trainer), trainer.step(&batch()).unwrap());
        assert!(weights(trainer).equal(&before));
        assert!(trainer.step(&batch()).unwrap().value_loss < first.value_loss && !weights(trainer).equal(&before));
    });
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
    let truncate = |group: &mut TrajectoryGroup| group.samples.iter_mut().for_each(|sample| sample.truncated = true);
    more.groups.extend([more.groups[0].clone(), TrajectoryGroup { masked: true, ..more.groups[2].clone() }]);
    truncate(&mut more.groups[4]);
    assert!(train(1, settings, &more).0.equal(&train(1, settings, &batch()).0));

    more.groups.iter_mut().for_each(truncate);
    let (weights, metrics) = train(2, settings, &more);
    assert!(weights.equal(&on_ranks(1, "", Kind::Float, |trainer, _| self::weights(trainer))[0]));
    assert_eq!((metrics.loss, metrics.grad_norm), (None, Some(0.0)));
}

#[test]
fn a_step_whose_samples_are_all_masked_moves_nothing_even_with_momentum() {
    on_ranks(2, "algo = 'ppo'\noptimizer.weight_decay = 0.1", Kind::Float, |trainer, _| {
        let mut batch = batch();
        trainer.step(&batch).unwrap();
        let before = weights(trainer);
        batch.groups.iter_mut().for_each(|group| group.masked = true);
        assert_eq!(trainer.step(&batch).unwrap().skipped_updates, 0);
        assert!(weights(trainer).equal(&before));
        assert_eq!([&trainer.policy, trainer.critic.as_ref().unwrap()].map(|model| model.optimizer.updates), [1, 1]);
    });
}

#[test]
fn a_nan_gradient_on_one_rank_makes_every_rank_skip_the_update() {
    on_ranks(3, "", Kind::Float, |trainer, _| {
        let before = weights(trainer);
        if trainer.mesh.rank() == 1 {
            let _ = trainer.policy.gradients().named().nth(5).unwrap().1.fill_(f64::NAN);
        }
        let metrics = trainer.step(&batch()).unwrap();
        assert_eq!((metrics.skipped_updates, metrics.grad_norm, trainer.policy.optimizer.updates), (1, None, 0));
        assert!(weights(trainer).equal(&before));
        assert!(
            trainer
                .policy
                .optimizer
                .moments
                .iter()
                .flat_map(|own| [&own.first, &own.second])
                .all(|moment| moment.equal(&moment.zeros_like()))
        );
        assert!(trainer.step(&batch()).unwrap().grad_norm.is_some());
    });
}

#[test]
fn updates_too_small_for_bf16_add_up_in_a_sharded_master_copy() {
    on_ranks(2, "optimizer.max_grad_norm = inf", Kind::BFloat16, |trainer, config| {
        let policy = &mut trainer.policy;
        policy.optimizer.weights.iter_mut().for_each(|master| drop(master.fill_(1.0)));
        for _ in 0..100 {
            policy.gradients().kept().iter().for_each(|bucket| drop(bucket.shallow_clone().fill_(100.0)));
            policy.update(&config.optimizer, &mut trainer.mesh, 1e-6).unwrap();
        }
        let buckets = policy.decoder.weights.trained.kept();
        assert_eq!(policy.optimizer.weights.len(), buckets.len());
        for (master, bucket) in policy.optimizer.weights.iter().zip(buckets) {
            assert_eq!(2 * master.numel(), bucket.numel());
            assert!(distance(master, &(master.ones_like() - 1e-4)) < 5e-6 && bucket.equal(&bucket.ones_like()));
        }
    });
}

#[test]
fn pure_bf16_loses_those_updates() {
    on_ranks(1, "optimizer.max_grad_norm = inf\nprecision = 'bf16-pure'", Kind::BFloat16, |trainer, config| {
        let policy = &mut trainer.policy;
        policy.optimizer.weights.iter_mut().for_each(|weights| drop(weights.fill_(1.0)));
        for (lr, expected) in [(1e-4, 1.0), (0.5, 0.5)] {
            policy.gradients().kept().iter().for_each(|bucket| drop(bucket.shallow_clone().fill_(100.0)));
            policy.update(&config.optimizer, &mut trainer.mesh, lr).unwrap();
            assert!(
                policy
                    .optimizer
                    .weights
                    .iter()
                    .all(|weights| distance(weights, &weights.full_like(expected)) <= lr / 50.0)
            );
        }
    });
}

#[test]
fn the_host_waits_for_the_device_no_more_often_with_many_micro_batches_than_with_one() {
    for settings in ["", "algo = 'ppo'\nkl_beta = 0.1\ntis = 'seq-tis'", "algo = 'sft'", "algo = 'reward-model'"] {
        let [(few_calls, few_waits), (many_calls, many_waits)] = [100_000, 1].map(|tokens| {
            let settings = format!("{settings}\nlearner.micro_batch_tokens = {tokens}");
            on_ranks(1, &settings, Kind::Float, |trainer, config| {
                let supervised = if config.algo.is_supervised() { supervised(config.algo) } else { Vec::new() };
                let batch = Batch { supervised, ..batch() };
                let calls = trace::calls(|| drop(trainer.step(&batch).unwrap()));
                (calls.len(), calls.iter().filter(|call| *call == trace::WAIT).count())
            })[0]
        });
        assert!(many_calls > few_calls && few_waits > 0, "{settings}");
        assert_eq!(many_waits, few_waits, "{settings}");
    }
}

#[test]
fn a_snapshot_in_place_gives_its_own_version_or_nothing() {
    on_ranks(1, "rollout.precision = 'bf16'", Kind::Float, |trainer, _| {
        let holding = Holding::plain(Compute { device: Device::Cpu, kind: Kind::BFloat16 });
        let sampler = Weights::load(Values::Zeros(&trainer.policy.decoder.architecture), holding).unwrap();
        let expected = bytes(&trainer.policy.decoder.weights.trained, Kind::BFloat16);
        let [started, kept, given_up] = [(); 3].map(|()| publish(trainer));
        started.keep();
        sampler.set(&given_up).unwrap();
        assert!(bytes(&sampler.trained, Kind::BFloat16) == expected);

        kept.keep();
        // Had setting the sampler made bytes of it, those would outlive this.
        given_up.give_up();
        trainer.step(&batch()).unwrap();
        assert!(publish(trainer).bytes() != expected);
        assert!(kept.bytes() == expected && started.bytes() == expected);
        assert!(std::panic::catch_unwind(|| given_up.bytes().len()).is_err());
    });
}

#[test]
fn an_update_waits_for_the_copy_of_the_version_before_it() {
    simulated::start();
    on_ranks(1, "", Kind::Float, |trainer, _| {
        let expected = bytes(&trainer.policy.decoder.weights.trained, Kind::Float);
        let started = publish(trainer);
        started.keep();
        trainer.step(&batch()).unwrap();
        assert!(started.bytes() == expected && publish(trainer).bytes() != expected);
    });
}

#[test]
fn commands_and_single_numbers_never_go_between_devices() {
    on_ranks(2, "", Kind::Float, |trainer, _| {
        let mesh = &mut trainer.mesh;
        let on_devices = |calls: Vec<String>| calls.contains(&trace::COLLECTIVE.into());
        assert!(!on_devices(trace::calls(|| assert_eq!(mesh.broadcast(vec![7; 3]).unwrap(), [7; 3]))));
        assert!(!on_devices(trace::calls(|| assert_eq!(mesh.sum([2.0]).unwrap(), [4.0]))));
        assert!(on_devices(trace::calls(|| mesh.sum_tensor(&Tensor::from_slice(&[1f32])).unwrap())));
    });
}

/// Two steps on two ranks. In the second, the last rank has only this share of the memory that the first step took.
fn train_within(settings: &str, share: Option<f64>) -> Vec<anyhow::Result<(StepMetrics, Tensor)>> {
    simulated::start();
    on_ranks(2, settings, Kind::Float, |trainer, config| {
        let mut batch = Batch { groups: [batch().groups, batch().groups].concat(), ..Batch::default() };
        // Not every model here has all the fixture's ids.
        let known = |ids: &[u32]| Vec::from_iter(ids.iter().map(|id| id % 256));
        for TrajectoryGroup { prompt, samples, .. } in &mut batch.groups {
            *prompt = known(prompt);
            for sample in samples {
                let content = Content { tokens: known(&sample.tokens), ..sample.clone().into_content() };
                *sample = sampled(content, sample.reward.unwrap());
            }
        }
        if config.algo.is_supervised() {
            batch.supervised = std::mem::take(&mut batch.groups);
        }
        let _ = simulated::memory();
        trainer.step(&batch)?;
        let simulated::Memory { live, peak } = simulated::memory();
        if let Some(share) = share.filter(|_| trainer.mesh.rank() == 1) {
            runtime::limit_memory(Device::Cpu, live as u64 + (share * (peak - live) as f64) as u64)?;
        }
        let metrics = trainer.step(&batch);
        runtime::limit_memory(Device::Cpu, u64::MAX)?;
        let masters = Tensor::cat(&trainer.policy.optimizer.weights, 0);
        Ok((metrics?, masters))
    })
}

#[test]
fn a_learner_that_runs_out_of_memory_goes_on_with_smaller_passes_to_the_same_weights() {
    let epochs = "learner.epochs = 2\nlearner.minibatches = 2\nkl_beta = 0.1\nalgo = 'ppo'";
    for settings in ["", "algo = 'sft'", epochs, "learner.shard = 'parameters'", "model = 'families/granite-moe'"] {
        let roomy = train_within(settings, None);
        for share in [0.97, 0.7, 0.45] {
            for (tight, roomy) in train_within(settings, Some(share)).into_iter().zip(&roomy) {
                let (tight, roomy) =
                    (tight.unwrap_or_else(|error| panic!("{settings}, {share}: {error}")), roomy.as_ref().unwrap());
                assert!(distance(&tight.1, &roomy.1) < 1e-5, "{settings} with {share} of the memory");
                assert!((tight.0.loss.unwrap() - roomy.0.loss.unwrap()).abs() < 1e-5, "{settings}");
                // The pieces of a group each compute its prompt, but nothing of an attempt that failed is counted.
                let counted = tight.0.computed_tokens as f64 / roomy.0.computed_tokens as f64;
                assert!((1.0..1.5).contains(&counted), "{settings}: {counted}");
            }
        }
    }
}

#[test]
fn running_out_of_memory_ends_a_deterministic_run_and_one_that_nothing_would_make_fit() {
    for (settings, share, expected) in [("deterministic = true", 0.7, "deterministic"), ("", 0.03, "out of memory in")]
    {
        for result in train_within(settings, Some(share)) {
            let error = format!("{:#}", result.err().unwrap());
            assert!(error.contains(expected), "{error}");
        }
    }
}
