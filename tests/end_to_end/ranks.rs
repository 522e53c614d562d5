//! Rollout servers of several ranks, and the slices that they take from sharded learners.

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use crate::families::{RL, all_families, place};
use crate::harness::{Place, are_close, column, is_alive, mean, signal, until};

#[test]
fn two_and_four_ranks_give_one_rank_s_greedy_tokens_in_every_family() {
    for family in all_families() {
        let place = place(&family);
        let greedy = "generate --model m --data rows.jsonl --temperature 0 --max-new-tokens 24 --precision fp32 --json";
        let [one, two, four] =
            [1, 2, 4].map(|ranks| place.run(&format!("{greedy} --threads 1 --gpus-per-rollout {ranks}")).lines());
        assert!(one.len() == 4 && two.len() == 4 && four.len() == 4);
        for (alone, divided) in one.iter().zip(&two).chain(one.iter().zip(&four)) {
            assert_eq!(alone["completion_ids"], divided["completion_ids"], "{family}");
            let [alone, divided] =
                [alone, divided].map(|row| serde_json::from_value::<Vec<f64>>(row["logprobs"].clone()).unwrap());
            assert!(are_close(&alone, &divided, 1e-4), "{family}");
        }
    }
}

#[test]
fn uneven_ranks_sample_with_the_weights_of_sharded_learners_and_with_their_adapters() {
    let layout = "--gpus-per-rollout 3 --learners 2 --set learner.shard=parameters --staleness 0 --lr 0.01 --steps 3";
    for family in ["phi3", "qwen3.5", "qwen3-moe"] {
        let place = place(family);
        for (run, flags) in [("full", ""), ("lora", "--lora-rank 2")] {
            place.run(&format!("{RL} {layout} {flags} --out {run}")).ok();
            let metrics = place.metrics(run);
            assert!(column(&metrics, "grad_norm").iter().all(|norm| *norm > 0.0), "{family}");
            assert!(column(&metrics, "logprob_gap_max").iter().all(|gap| *gap < 1e-3), "{family} {run}: {metrics:?}");
        }
    }
}

#[test]
fn servers_of_two_ranks_learn() {
    let place = Place::new();
    place.run("--rollouts 2 --gpus-per-rollout 2 --learners 2 --steps 300 --out run").ok();
    let rewards = column(&place.metrics("run"), "reward");
    assert!(mean(&rewards[280..]) > mean(&rewards[..5]) + 0.15, "{rewards:?}");
}

/// The newest process that a server has started as its second rank.
fn second_rank(place: &Place, run: &str, server: usize) -> i32 {
    let log = place.text(&format!("{run}/logs/rollout-{server}.log"));
    log.rsplit_once("rank 1 of this server is process ").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_rank_or_a_sharded_learner_that_is_lost_costs_no_byte() {
    let place = Place::new();
    let common = "--deterministic --staleness 2 --rollouts 2 --gpus-per-rollout 2 --learners 2 --steps 60 \
                  --set learner.shard=parameters --prompts-per-step 8 --checkpoint-every 10 --set rollout.lease_timeout_s=4";
    place.run(&format!("{common} --out calm")).ok();

    let mut run = place.start(&format!("{common} --out wild"));
    for (step, server, how) in [(5, 0, SIGKILL), (15, 1, SIGSTOP)] {
        run.reach("wild", step);
        let (first, second) = (place.workers("wild", "rollout")[server], second_rank(&place, "wild", server));
        signal(second, how);
        until("the whole server to end", || (!is_alive(first) && !is_alive(second)).then_some(()));
    }
    run.reach("wild", 35);
    signal(place.workers("wild", "learner")[1], SIGKILL);
    run.wait().ok();
    for file in ["model/model.safetensors", "samples.jsonl"] {
        assert!(place.read(&format!("calm/{file}")) == place.read(&format!("wild/{file}")), "{file} differs");
    }
    until("every rank to end", || (0..2).all(|server| !is_alive(second_rank(&place, "wild", server))).then_some(()));
}
