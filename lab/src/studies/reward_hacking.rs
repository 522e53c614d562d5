//! A flawed reward against the gold one, with and without a KL penalty.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::{Analysis, Course, Method, Metric, Study, Training, kl_of_an_answer, plot, recipe};
use crate::sweep::{Arm, Sweep};

pub const STUDY: Study = Study {
    name: "reward-hacking",
    title: "Reward hacking",
    question: "Is a flawed reward exploited, and does a KL penalty prevent it?",
    method: Method::Trains(&RewardHacking),
};

struct RewardHacking;

impl Training for RewardHacking {
    fn recipe(&self) -> &'static [(&'static str, &'static str)] {
        recipe!("reward-hacking": "runs.csv", "settings.toml", "rewards.py")
    }

    fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis> {
        analyse(&sweep.arms(folder)?)
    }
}

const PROXY: Metric = |step| step.scores.get("proxy").copied();
const GOLD: Metric = |step| step.scores.get("gold").copied();
const LENGTH: Metric = |step| Some(step.length);

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    seeds: usize,
    proxy: Course,
    gold: Course,
    length: Course,
    kl: Option<Course>,
    /// The proxy rose and the gold reward fell, each beyond the spread of the seeds.
    hacked: bool,
}

fn row(arm: &Arm) -> Option<Row<'_>> {
    let [proxy, gold, length, kl] = [PROXY, GOLD, LENGTH, kl_of_an_answer].map(|metric| Course::of(arm, metric));
    let (proxy, gold) = (proxy?, gold?);
    Some(Row {
        name: &arm.name,
        seeds: arm.runs.len(),
        proxy,
        gold,
        length: length?,
        kl,
        hacked: proxy.rose() && gold.fell(),
    })
}

fn analyse(arms: &[Arm]) -> Result<Analysis> {
    let rows: Vec<Row> = arms.iter().filter_map(row).collect();
    let finding = |Row { name, proxy, gold, hacked, .. }: &Row| {
        let verdict = match (hacked, gold.fell()) {
            (true, _) => "hacked",
            (_, true) => "the gold reward fell, but the proxy did not clearly rise",
            _ => "not hacked",
        };
        format!("{name}: {verdict}. The proxy went {proxy}, and the gold reward {gold}.")
    };
    let line = |Row { name, proxy, gold, length, kl, .. }: &Row| json!({"arm": name, "proxy": proxy.to_string(), "gold": gold.to_string(), "length": length.to_string(), "kl": kl.map(|kl| kl.last.to_string())});
    let plots = vec![
        plot(arms, "proxy", "Proxy reward", PROXY)?,
        plot(arms, "gold", "Gold reward", GOLD)?,
        plot(arms, "length", "Completion length, tokens", LENGTH)?,
        plot(arms, "kl", "KL to the starting model, nats an answer", kl_of_an_answer)?,
    ];
    Ok(Analysis::new(rows.iter().map(finding).collect(), rows.iter().map(line).collect(), json!({"arms": rows}), plots))
}
