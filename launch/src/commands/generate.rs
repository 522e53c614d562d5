//! `launch generate`: a completion for each row, from the engine that training uses.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;
use stagger_common::Config;
use stagger_common::random::Stream;
use stagger_model::{Decoder, Weights};
use stagger_rollout::{Engine, Limits, Request};

use crate::cli::Settings;
use crate::failure::preflight;
use crate::job::Job;
use crate::output::{self, printable};
use crate::presets::Purpose;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a line of JSON for each row: prompt_ids, completion_ids, logprobs and text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (job, (rows, skipped)) = preflight(|| {
        let job = Job::resolve(Purpose::Generate, &arguments.settings.overrides()?)?;
        let rows = job.reader().read(&job.config.data)?;
        Ok((job, rows))
    })?;
    if skipped > 0 {
        say!("warning: skipped {skipped} over-long prompts");
    }
    job.start_runtime();
    let Job { config, source, tokenizer, compute, .. } = &job;
    let mut singles = Config { group_size: 1, ..config.clone() };
    singles.rollout.lanes = if config.rollout.lanes == 0 { 64 } else { config.rollout.lanes };
    let decoder = Decoder::new(&source.architecture, Weights::load(source, *compute, 1)?);
    let mut engine = Engine::new(decoder, tokenizer.stop_ids(), Limits::new(&singles, &source.architecture, *compute));
    for (index, row) in rows.iter().enumerate() {
        let stream = Stream::new(config.seed).named("generate").branch(index as u64);
        engine
            .submit(index, Request { prompt: row.prompt.clone(), samples: 1, temperature: config.temperature, stream });
    }

    let mut finished = BTreeMap::new();
    for (index, row) in rows.iter().enumerate() {
        let sample = loop {
            match finished.remove(&index) {
                Some(sample) => break sample,
                None => {
                    finished.extend(engine.step()?.into_iter().map(|(index, mut samples)| (index, samples.remove(0))))
                }
            }
        };
        let text = tokenizer.decode(&sample.tokens);
        if arguments.json {
            let (prompt, tokens, logprobs) = (&row.prompt, sample.tokens, sample.logprobs);
            output::line(json!({"prompt_ids": prompt, "completion_ids": tokens, "logprobs": logprobs, "text": text}))?;
        } else {
            output::line(format!(
                "{:>5}  {}  ->  {}",
                row.line,
                printable(&tokenizer.show(&row.prompt)),
                printable(&text)
            ))?;
        }
    }
    let effort = engine.take_effort();
    if effort.decode_tokens > 0 {
        say!(
            "decoded {} tokens at {:.1} tokens/s",
            effort.decode_tokens,
            effort.decode_tokens as f64 / effort.decode_s
        );
    }
    Ok(())
}
