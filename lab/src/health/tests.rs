use stagger_common::random::Seed;

use super::*;

fn health(settings: &str) -> Health {
    Health::new(&Config::from_toml(&format!("lr = 1e-3\n{settings}")).unwrap())
}

fn healthy(step: u64) -> StepMetrics {
    StepMetrics {
        step,
        reward: 0.5 + 0.2 * (step % 2) as f64,
        reward_std: Some(0.45),
        entropy: 1.0,
        lr: 1e-3,
        grad_norm: Some(1.0),
        update_ratio: Some(1e-6),
        logprob_gap_mean: Some(0.02),
        lag_mean: Some(4.0),
        lag_max: Some(4),
        ..StepMetrics::default()
    }
}

/// Of forty steps, which `spoil` changes from step `first` on.
fn warnings(settings: &str, first: u64, spoil: fn(&mut StepMetrics)) -> Vec<String> {
    let mut health = health(settings);
    let observe = |mut metrics: StepMetrics| {
        if metrics.step >= first {
            spoil(&mut metrics);
        }
        health.observe(&metrics)
    };
    (1..=40).map(healthy).flat_map(observe).collect()
}

#[track_caller]
fn assert_only(warnings: Vec<String>, parts: &[&str]) {
    assert!(warnings.len() == 1 && parts.iter().all(|part| warnings[0].contains(part)), "{warnings:?}");
}

fn ruin(step: &mut StepMetrics) {
    (step.reward, step.reward_std, step.zero_variance_share) = (0.0, Some(0.0), Some(1.0));
    step.entropy = 0.01;
}

#[test]
fn a_held_out_reward_clearly_below_its_start_is_reported_once() {
    let mut health = health("");
    let observe = |(step, reward)| {
        health.observe_evaluation(&Evaluation { step, reward, length: 1.0, prompts: 900, ..Evaluation::default() })
    };
    let warnings = (0..).zip([0.8, 0.9, 0.79, 0.76, 0.5]).filter_map(observe).collect();
    assert_only(warnings, &["step 3", "0.760, below the 0.800"]);
}

#[test]
fn a_negative_reward_that_rises_is_no_collapse() {
    let mut health = health("");
    assert!(
        (1..=40).all(|step| health.observe(&StepMetrics { reward: step as f64 - 100.0, ..healthy(step) }).is_empty())
    );
}

#[test]
fn a_collapse_is_named_at_its_first_step_with_its_cause_and_nothing_else() {
    for first in [2, 5, 21] {
        assert_only(warnings("", first, ruin), &[&format!("step {first}: the reward collapsed"), "`lr` from 1e-3"]);
    }
    assert_only(warnings("tis = 'none'", 21, ruin), &["step 21:", "too high for a lag of 4 under `tis = none`"]);
    // One group a step is too few for the fall to be sure, but the signal is gone.
    assert_only(warnings("prompts_per_step = 1", 2, ruin), &["step 2: the reward collapsed to 0.00", "too high"]);
    assert_only(
        warnings("", 21, |step| step.reward = 0.0),
        &["step 21: the reward collapsed", "to 0.00", "check the reward"],
    );
    let adrift = warnings("tis = 'none'", 21, |step| (step.reward, step.logprob_gap_mean) = (0.0, Some(2.0)));
    assert!(adrift.concat().contains("from its sampler: the learning rate is too high for a lag of 4"), "{adrift:?}");
    let after_a_leap = warnings("", 21, |step| (step.reward, step.update_ratio) = (0.0, Some(5e-3)));
    assert_only(after_a_leap, &["step 21:", "by 0.5% of their size: the learning rate is too high"]);
}

#[test]
fn an_offset_in_the_reward_hides_no_collapse() {
    let mut health = health("");
    let observe = |mut step: StepMetrics| {
        if step.step >= 6 {
            ruin(&mut step);
        }
        health.observe(&StepMetrics { reward: step.reward + 10.0, zero_variance_share: None, ..step })
    };
    assert_only(
        (1..=20).map(healthy).flat_map(observe).collect(),
        &["step 6: the reward collapsed from 10.62 to 10.00"],
    );
}

#[test]
fn the_noise_of_a_small_batch_is_no_collapse() {
    for (seed, groups, chance) in (0..60).map(|seed| (seed, [1, 2, 4, 8][seed as usize % 4], 0.1 + 0.01 * seed as f64))
    {
        let (mut health, draws) = (health(&format!("prompts_per_step = {groups}")), Seed::new(seed));
        for step in 1..=300 {
            // At worst, each group is all right or all wrong.
            let reward = mean((0..groups).map(|group| f64::from(draws.uniform(8 * step + group) < chance))).unwrap();
            let metrics = StepMetrics { reward, reward_std: Some((reward * (1.0 - reward)).sqrt()), ..healthy(step) };
            assert!(!health.observe(&metrics).concat().contains("collapse"), "seed {seed}");
        }
    }
}

#[test]
fn weights_that_do_not_move_are_named_unless_the_schedule_or_the_trust_region_holds_them() {
    assert_only(warnings("", 1, |step| step.update_ratio = Some(2e-8)), &["step 10:", "too low", "by 2e-8"]);
    let spoils: [fn(&mut StepMetrics); 3] = [
        |step| (step.update_ratio, step.lr) = (Some(2e-8), 1e-5),
        |step| (step.update_ratio, step.grad_norm) = (Some(0.0), Some(0.0)),
        |step| (step.update_ratio, step.trust_step_scale) = (Some(1e-7), Some(0.1)),
    ];
    assert!(spoils.into_iter().all(|spoil| warnings("", 1, spoil).is_empty()));
}

#[test]
fn a_term_that_never_varied_is_named_and_one_that_was_learned_or_only_watches_is_not() {
    let tidy = |step: &mut StepMetrics| {
        step.scores = [("math".into(), step.reward), ("tidy".into(), 1.0)].into();
        step.score_stds = [("math".into(), 0.4), ("tidy".into(), 0.0)].into();
    };
    let named = warnings("reward = 'math + tidy=exact'", 1, tidy);
    assert_only(named, &["step 1: the reward `tidy` is always the same: it gave 1 to"]);
    assert_eq!(warnings("reward = 'math + tidy=exact'", 11, tidy), [""; 0]);
    assert_eq!(warnings("reward = 'math + tidy=0*exact'", 1, tidy), [""; 0]);
    let alone = warnings("", 1, |step| {
        ruin(step);
        step.score_stds = [("math".into(), 0.0)].into();
    });
    assert!(!alone[0].contains("max_new_tokens"));
    assert_only(alone, &["the reward `math` is always the same: it gave 0 to"]);
}

#[test]
fn each_other_fault_is_reported_once_and_noise_never() {
    assert_eq!(warnings("", 1, |_| ()), [""; 0]);
    for (spoil, expected) in [
        ((|step| step.logprob_gap_mean = Some(0.5)) as fn(&mut StepMetrics), "up from 0.02"),
        (|step| step.zero_variance_share = Some(1.0), "step 30: for 10 steps"),
        (|step| (step.reward, step.zero_variance_share) = (1.0, Some(1.0)), "learned all that these prompts teach"),
        (|step| (step.lag_max, step.masked_samples) = (None, 8), "step 21: every sample was masked"),
        (|step| step.skipped_updates = 1, "step 21: the gradient was not finite"),
    ] {
        assert_only(warnings("", 21, spoil), &[expected]);
    }
}
