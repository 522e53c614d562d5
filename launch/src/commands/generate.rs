//! `launch generate`: a completion for each row, from the engine that training uses.

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_task::data::Use;

use crate::console::failure::preflight;
use crate::console::output::{self, printable};
use crate::console::settings::Settings;
use crate::job::{Job, warn_of_rows};
use crate::sampling::{Completions, with_messages};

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
        let job = Job::to_sample(&arguments.settings.overrides()?)?;
        let rows = job.reader(Use::Complete).read(&job.config.data)?;
        job.check_programs()?;
        Ok((job, rows))
    })?;
    warn_of_rows(skipped, &rows);
    job.start_runtime();
    let (tokenizer, mut completions) =
        (&job.tokenizer, Completions::new(&job, &rows, 1, job.config.temperature, None)?);
    for (row, samples) in rows.iter().zip(&mut completions) {
        let sample = samples?.remove(0);
        let is_lost = sample.episode.as_ref().is_some_and(|episode| episode.is_lost);
        ensure!(!is_lost, "row {}: {}", row.line, sample.error.as_deref().unwrap_or("the prompt is too long"));
        let text = tokenizer.answer_of(&sample);
        let prompt = if sample.episode.is_some() { sample.openings().next().unwrap_or_default() } else { &row.prompt };
        if arguments.json {
            let (tokens, logprobs) = (tokenizer.plain_ids(sample.after_opening()), &sample.logprobs);
            let prompt = tokenizer.plain_ids(prompt);
            let record = json!({"prompt_ids": prompt, "completion_ids": tokens, "logprobs": logprobs, "text": text});
            output::line(with_messages(record, &sample))?;
        } else {
            output::line(format!("{:>5}  {}  ->  {}", row.line, printable(&tokenizer.show(prompt)), printable(&text)))?;
        }
    }
    let engine = &mut completions.rollouts.engine;
    let effort = engine.take_effort();
    if effort.decode_tokens > 0 {
        say!(
            "decoded {} tokens at {:.1} tokens/s, in {} steps",
            effort.decode_tokens,
            effort.decode_tokens as f64 / effort.decode_s,
            effort.decode_steps
        );
    }
    if engine.pauses() > 0 {
        say!("the KV cache was full, and paused a sequence {} times; see `rollout.cache_gb`", engine.pauses());
    }
    Ok(())
}
