//! `launch report`: draws the report of a run or a sweep again.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::console::failure::preflight;
use crate::console::output;

#[derive(clap::Args)]
pub struct Arguments {
    dir: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { dir, json }: &Arguments) -> Result<()> {
    let report = preflight(|| stagger_lab::report::write(dir))?;
    output::fields(*json, &json!({"report": report}))
}
