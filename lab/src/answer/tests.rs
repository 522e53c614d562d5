use stagger_common::Config;
use stagger_common::records::{Evaluation, StepMetrics};

use super::*;

/// Untrained, it scores 0.8. Its training reward reaches the final held-out one in the second of three steps.
fn arm(k: u64, speed: u64, rewards: &[f64]) -> Arm {
    let config = Config { staleness: Staleness::Bounded(k), steps: 3, ..Config::default() };
    let run = |(seed, &reward): (usize, &f64)| {
        let step = |(step, reward): (u64, f64)| {
            let time_s = 1000.0 * step as f64 / speed as f64;
            StepMetrics { step, reward, time_s, completion_tokens: 1000, ..StepMetrics::default() }
        };
        let evaluation = |(step, reward)| Evaluation { step, reward, length: 1.0, prompts: 1, ..Evaluation::default() };
        Run {
            folder: "".into(),
            config: Config { seed: seed as u64, ..config.clone() },
            steps: [(1, 0.8), (2, reward), (3, reward)].map(step).into(),
            evaluations: [(0, 0.8), (3, reward)].map(evaluation).into(),
            supervised: Vec::new(),
        }
    };
    Arm { name: String::new(), family: String::new(), runs: rewards.iter().enumerate().map(run).collect(), config }
}

fn synchronous() -> Arm {
    arm(0, 100, &[0.91, 0.92, 0.93])
}

#[test]
fn the_smallest_k_that_holds_and_is_about_the_fastest_is_recommended() {
    let good = [0.912, 0.92, 0.934];
    let arms =
        [arm(16, 300, &[0.70, 0.72, 0.74]), synchronous(), arm(1, 130, &good), arm(2, 200, &good), arm(4, 205, &good)];
    let answer = Answer::of(&arms, &[]);
    assert_eq!(answer.recommended_staleness, Some(Staleness::Bounded(2)));
    assert!(answer.findings()[0].contains("2.00 times") && answer.findings()[0].ends_with("less at k = 16."));
    let (chosen, worse) = (&answer.settings[2], &answer.settings[4]);
    assert_eq!(
        format!("{:.3} {:.3}", chosen.tolerance.unwrap(), chosen.difference.unwrap()),
        "0.030 0.002 (-0.003 to 0.007)"
    );
    assert_eq!((chosen.time_to_synchronous_s, chosen.seeds_that_reached_it), (Some(10.0), 2));
    assert_eq!((worse.verdict, worse.time_to_synchronous_s), (Some(Verdict::Worse), None));
}

#[test]
fn seeds_that_cannot_tell_say_so_and_how_many_more_would() {
    // The differences have mean 0 and deviation 0.03, so t / sqrt(n) must fall below 1: 2.447 / sqrt(7) does.
    let answer = Answer::of(&[synchronous(), arm(4, 200, &[0.88, 0.92, 0.96])], &[]);
    assert_eq!((answer.recommended_staleness, answer.settings[1].more_seeds), (None, Some(4)));
    assert!(answer.findings()[0].contains("cannot tell whether k = 4 holds"));
    let single = Answer::of(&[arm(0, 100, &[0.9]), arm(4, 200, &[0.9])], &[]);
    assert_eq!((single.recommended_staleness, single.settings[1].more_seeds), (None, Some(2)));
}

#[test]
fn with_nothing_to_gain_it_is_0_and_with_nothing_to_compare_it_is_none() {
    let unclear_but_no_faster = Answer::of(&[synchronous(), arm(4, 102, &[0.88, 0.92, 0.96])], &[]);
    assert_eq!(unclear_but_no_faster.recommended_staleness, Some(SYNCHRONOUS));
    let alone = Answer::of(&[arm(1, 100, &[0.9, 0.9]), arm(4, 200, &[0.9, 0.9])], &[]);
    assert!(alone.recommended_staleness.is_none() && alone.findings()[0].contains("add 0"));
}

#[test]
fn a_failed_seed_counts_against_its_k_and_is_named() {
    let arms = [synchronous(), arm(4, 200, &[0.912, 0.92, 0.934])];
    let answer =
        |failed| Answer::of(&arms, &[Unfinished { family: String::new(), staleness: Staleness::Bounded(4), failed }]);
    assert_eq!(answer(true).recommended_staleness, Some(SYNCHRONOUS));
    assert!(answer(true).findings()[0].ends_with("A run failed at k = 4."));
    assert_eq!(answer(false).recommended_staleness, Some(Staleness::Bounded(4)));
    assert!(answer(false).findings()[1].contains("leaves out 1 runs"));
}

#[test]
fn a_correction_that_fails_does_not_answer_for_one_that_may_hold() {
    let bad = || Arm { family: "tis=none".into(), ..arm(4, 200, &[0.1, 0.11, 0.12]) };
    let answer = |rewards: &[f64]| Answer::of(&[bad(), synchronous(), arm(4, 200, rewards)], &[]).recommended_staleness;
    assert_eq!(answer(&[0.88, 0.92, 0.96]), None);
    assert_eq!(answer(&[0.905, 0.916, 0.924]), Some(Staleness::Bounded(4)));
}

/// With each seed's speed multiplied by its factor.
fn unsteady(mut arm: Arm, factors: [f64; 3]) -> Arm {
    for (run, factor) in arm.runs.iter_mut().zip(factors) {
        run.steps.iter_mut().for_each(|step| step.time_s /= factor);
    }
    arm
}

#[test]
fn speeds_are_ranked_only_where_their_intervals_separate() {
    let (good, noise) = ([0.912, 0.92, 0.934], [1.0 / 1.1, 1.0, 1.1]);
    let answer = |speeds: [u64; 2]| {
        let arms = [synchronous(), arm(1, speeds[0], &good), arm(4, speeds[1], &good)];
        Answer::of(&arms.map(|arm| unsteady(arm, noise)), &[])
    };
    // Each interval reaches a factor of exp(4.303 ln 1.1 / sqrt 3) = 1.267 to either side.
    let overlapping = answer([130, 95]);
    assert_eq!(format!("{:.1}", overlapping.settings[0].speed.unwrap()), "100.0 (78.9 to 126.7)");
    assert_eq!(overlapping.recommended_staleness, None);
    assert!(overlapping.findings()[0].contains("cannot tell whether k = 1 is faster than k = 0: 130 (103 to 165)"));
    for (speeds, k) in [([130, 170], 4), ([170, 200], 1), ([170, 300], 4), ([60, 50], 0)] {
        assert_eq!(answer(speeds).recommended_staleness, Some(Staleness::Bounded(k)), "{speeds:?}");
    }
}

#[test]
fn where_synchronous_training_learned_nothing_there_is_no_verdict() {
    for rewards in [[0.8; 3], [0.804; 3], [0.7, 0.71, 0.72], [0.79, 0.82, 0.9]] {
        let answer = Answer::of(&[arm(0, 100, &rewards), arm(4, 200, &rewards)], &[]);
        assert_eq!((answer.recommended_staleness, answer.settings[1].verdict), (None, None), "{rewards:?}");
        assert!(answer.findings()[0].starts_with("Nothing was learned"));
        assert_eq!(Answer::of(&[arm(0, 100, &rewards)], &[]).findings(), answer.findings());
    }
}

#[test]
fn sampling_ahead_in_the_first_step_is_no_speed_and_a_lag_that_never_came_up_is_not_vouched_for() {
    // Both start up for 7 s. The stale runs then sample all three steps before their first, and take 30 s too, or 15.
    let timed = |mut arm: Arm, times: [f64; 3]| {
        for run in &mut arm.runs {
            run.steps.iter_mut().zip(times).for_each(|(step, time_s)| (step.time_s, step.lag_max) = (time_s, Some(2)));
        }
        arm
    };
    let answer = |times| {
        Answer::of(&[timed(synchronous(), [17.0, 27.0, 37.0]), timed(arm(16, 1, &[0.912, 0.92, 0.934]), times)], &[])
    };
    let level = answer([35.0, 36.0, 37.0]);
    assert!(level.settings.iter().all(|setting| (setting.tokens_per_s.unwrap() - 100.0).abs() < 1e-9));
    assert_eq!(level.recommended_staleness, Some(SYNCHRONOUS));
    let reason = answer([20.0, 21.0, 22.0]).findings().remove(0);
    assert!(
        reason.contains("Use k = 16. It runs at 2.00 times") && reason.contains("No lag above 2 came up"),
        "{reason}"
    );
}
