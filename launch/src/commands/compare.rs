//! `launch compare`: the sparsity and the size of an update.

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_lab::compare::{ETA, compare};
use stagger_model::Source;
use tch::Kind;

use crate::console::failure::preflight;
use crate::console::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model before training: `tiny`, a Hub id or a folder
    base: String,
    /// The model after it
    tuned: String,
    /// A weight is unchanged if it moved by at most this share of its size
    #[arg(long, value_name = "X", default_value_t = ETA)]
    eta: f64,
    /// Compare the weights as they are stored, instead of rounding both to bf16
    #[arg(long)]
    unrounded: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { base, tuned, eta, unrounded, json }: &Arguments) -> Result<()> {
    let found = preflight(|| {
        ensure!((0.0..=1.0).contains(eta), "`--eta` is {eta}, and must be from 0 to 1");
        compare(
            &Source::open(base)?,
            &Source::open(tuned)?,
            if *unrounded { Kind::Float } else { Kind::BFloat16 },
            *eta,
        )
    })?;
    if *json {
        return output::line(json!(found));
    }
    output::table(&found.layers.iter().chain([&found.overall]).map(|layer| json!(layer)).collect::<Vec<_>>())
}
