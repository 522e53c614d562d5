//! `launch study`: a recipe run as a sweep, then its analysis.

use anyhow::Result;
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_common::files::write_atomically;
use stagger_lab::sync_vs_async;

use crate::failure::preflight;
use crate::output;
use crate::sweep::{self, Options, Request};

#[derive(clap::Args)]
pub struct Arguments {
    /// The study; with none, they are listed
    #[arg(value_parser = [sync_vs_async::NAME])]
    name: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { name, options }: &Arguments) -> Result<()> {
    if name.is_none() {
        let studies =
            json!({sync_vs_async::NAME: "What the staleness bound buys and costs, with and without correction"});
        return output::fields(options.json, &studies);
    }
    let request = preflight(|| {
        let rows = sweep::parse(include_str!("../../../recipes/sync-vs-async.csv"), "sync-vs-async.csv")?;
        let base = Overrides::from_toml(include_str!("../../../recipes/sync-vs-async.toml"))?
            .then(&options.settings.overrides()?);
        let seeds = if options.seeds.is_empty() { &[1, 2, 3] } else { &options.seeds[..] };
        Ok(Request { rows: sweep::expand(rows, &[], seeds)?, base, command: "train".into(), study: name.clone() })
    })?;
    sweep::execute(Some(request), options, |sweep, folder| {
        let found = sync_vs_async::analyse(&sweep.arms(folder)?);
        write_atomically(&folder.join("summary.json"), serde_json::to_vec_pretty(&found)?)?;
        if options.json {
            return output::line(json!(found));
        }
        let row = |arm: &sync_vs_async::Row| {
            let (reward, speed) = (arm.held_out_reward.to_string(), arm.tokens_per_s.mean);
            json!({"arm": arm.name, "k": arm.staleness, "lag": arm.lag_mean.mean, "held_out_reward": reward, "tokens_per_s": speed})
        };
        output::table(&found.arms.iter().map(row).collect::<Vec<_>>())?;
        output::line(format!("\n{}", found.findings.join("\n")))
    })
}
