use crate::harness::{Place, column, mean};

const SLOW_TOOL: &str = "import asyncio, math
async def calculator(expression: str) -> int:
    'Works out a sum.'
    await asyncio.sleep(0.6 if expression.endswith('0') else 0.05)
    return sum(math.prod(map(int, term.split('*'))) for term in expression.split('+'))";

/// Each step's bound, which no token of it exceeds.
fn bounds(place: &Place, run: &str) -> Vec<f64> {
    let bounds = column(&place.metrics(run), "staleness");
    let samples = place.rows(&format!("{run}/tokens.jsonl"));
    assert_eq!(samples.len(), 32 * bounds.len());
    for sample in samples {
        let bound = bounds[sample["step"].as_u64().unwrap() as usize - 1];
        assert!(sample["lags"].as_array().unwrap().iter().all(|lag| lag.as_f64().unwrap() <= bound), "{sample}");
    }
    bounds
}

#[test]
fn the_bound_rises_for_a_slow_tool_up_to_its_limit_and_stays_low_where_samples_drift() {
    let place = Place::with_python();
    place.write("slow.py", SLOW_TOOL);
    let common = "--data calculator --tools python:slow.py:calculator --prompts-per-step 4 --threads 1 \
                  --set learner.log_tokens=true --set eval.every=0";
    place.run(&format!("{common} --max-staleness 6 --steps 30 --out calm")).ok();
    assert_eq!(bounds(&place, "calm").into_iter().fold(0.0, f64::max), 6.0);
    place.run("--resume --max-staleness 2 --steps 40 --out calm").ok();
    assert!(bounds(&place, "calm")[30..].iter().all(|bound| *bound <= 2.0));

    place.run(&format!("{common} --tis none --lr 2e-3 --steps 8 --out drifting")).ok();
    let drifting = bounds(&place, "drifting");
    assert!(drifting[1] == 1.0 && drifting[2..].contains(&0.0), "{drifting:?}");
}

#[test]
fn a_built_in_task_is_evaluated_at_both_ends_and_its_samples_are_whole_groups_with_their_advantages() {
    let place = Place::new();
    place.run("--single-node --threads 1 --steps 4 --set learner.logged_samples=9 --out run").ok();
    place.run("--resume --steps 12 --out run").ok();
    assert_eq!(column(&place.rows("run/eval.jsonl"), "step"), [0.0, 4.0, 12.0]);
    let samples = place.rows("run/samples.jsonl");
    assert_eq!(samples.len(), 12 * 16);
    for group in samples.chunks(8) {
        assert!(group.iter().all(|sample| sample["slot"] == group[0]["slot"]));
        let rewards = column(group, "reward");
        let centred = Vec::from_iter(rewards.iter().map(|reward| reward - mean(&rewards)));
        let std = (centred.iter().map(|value| value * value).sum::<f64>() / 7.0).sqrt();
        let is_right = |(ours, centred): (&f64, &f64)| (ours - centred / (std + 1e-6)).abs() < 1e-9;
        assert!(column(group, "advantage").iter().zip(&centred).all(is_right), "{group:?}");
    }
    assert!(column(&samples, "advantage").iter().any(|advantage| *advantage > 0.0));
}

#[test]
fn the_long_task_has_long_uneven_answers_and_is_learned() {
    let place = Place::new();
    let flags = "--data repeated-addition --single-node --threads 1 --deterministic --steps 60 --out run --json";
    let summary = place.run(flags).json();
    assert!(
        summary["held_out_reward"].as_f64().unwrap() > summary["start_reward"].as_f64().unwrap() + 0.15,
        "{summary}"
    );
    let mut lengths = Vec::new();
    for sample in place.rows("run/samples.jsonl") {
        let [prompt, working] = ["prompt", "completion"].map(|name| sample[name].as_str().unwrap());
        let terms = Vec::from_iter(prompt.split(['*', '+', '=']).filter_map(|term| term.parse::<u32>().ok()));
        let is_right = working.rsplit('=').next().unwrap().parse() == Ok(terms[0] * terms[1] + terms[2]);
        assert_eq!(sample["reward"] == 1.0, is_right, "{sample}");
        lengths.extend(is_right.then_some(working.len()));
    }
    lengths.sort();
    assert!(lengths[0] < 130 && lengths[lengths.len() / 10] > 100 && lengths[lengths.len() - 1] > 400, "{lengths:?}");
}
