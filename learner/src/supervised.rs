//! Supervised fine-tuning on answer tokens, through the same passes and optimizer as reinforcement learning.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stagger_common::records::{Record, StepMetrics};
use stagger_common::{Config, Slot, Task};
use stagger_model::{Packed, Tokenizer};
use tch::Kind;

use crate::Policy;
use crate::data::{Data, Row};
use crate::micro_batch::{Example, continuations, divide};
use crate::optimizer::learning_rate;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SftMetrics {
    pub step: u64,
    pub time_s: f64,
    /// Null in the file when it is not finite.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    /// The chance that a sampled answer to a held-out prompt is exactly right.
    pub accuracy: Option<f64>,
}

impl Record for SftMetrics {
    const FILE: &str = StepMetrics::FILE;
}

/// Trains for `config.steps` steps, or until the target accuracy, and gives `record` each step's metrics.
pub fn train(
    policy: &mut Policy,
    config: &Config,
    data: &Data,
    tokenizer: &Tokenizer,
    mut record: impl FnMut(SftMetrics) -> Result<()>,
) -> Result<()> {
    let (start, batch, device) = (Instant::now(), config.prompts_per_step as u64, policy.decoder.compute().device);
    let held_out = answered(data.held_out.iter(), tokenizer)?;
    for step in 0..config.steps {
        let task = |slot| Task::Train { slot: Slot(slot), attempt: 0 };
        let rows =
            answered((step * batch..(step + 1) * batch).map(|slot| data.row(task(slot), config.seed)), tokenizer)?;
        let (examples, mut loss) = (examples(&rows), 0.0);
        let tokens: usize = examples.iter().map(|example| example.completion.len()).sum();
        let micro_batches = divide(&examples, [0, 1], config.learner.micro_batch_tokens);
        let packed: Vec<_> =
            micro_batches.iter().map(|examples| Packed::new(&continuations(examples), device)).collect();
        policy.accumulate(config, &packed, |_, log_probs| {
            let part = -log_probs.sum(Kind::Float) / tokens as f64;
            loss += part.double_value(&[]);
            part
        })?;
        let (lr, step) = (learning_rate(config, step), step + 1);
        let grad_norm = policy.update(config, lr)?;

        let due = config.eval.every > 0 && (step % config.eval.every == 0 || step == config.steps);
        let accuracy = due.then(|| accuracy(policy, config, &held_out)).transpose()?;
        record(SftMetrics { step, time_s: start.elapsed().as_secs_f64(), loss: Some(loss), grad_norm, lr, accuracy })?;
        if config.sft.target_accuracy > 0.0 && accuracy >= Some(config.sft.target_accuracy) {
            break;
        }
    }
    Ok(())
}

/// Each row with the ids of its answer.
pub fn answered<'a>(rows: impl Iterator<Item = &'a Row>, tokenizer: &Tokenizer) -> Result<Vec<(&'a Row, Vec<u32>)>> {
    let encode =
        |row: &Row| tokenizer.encode_answer(&row.answer).with_context(|| format!("the answer on line {}", row.line));
    rows.map(|row| Ok((row, encode(row)?))).collect()
}

fn examples<'a>(rows: &'a [(&Row, Vec<u32>)]) -> Vec<Example<'a, ()>> {
    let rows = rows.iter().enumerate();
    rows.map(|(group, (row, answer))| Example { group, prompt: &row.prompt, completion: answer, extra: () }).collect()
}

/// The mean probability of the whole answer, which is what sampling would estimate.
fn accuracy(policy: &Policy, config: &Config, rows: &[(&Row, Vec<u32>)]) -> Result<f64> {
    let mut total = 0.0;
    for examples in divide(&examples(rows), [0, 1], config.learner.micro_batch_tokens) {
        let packed = Packed::new(&continuations(examples), policy.decoder.compute().device);
        let mut log_probs = Vec::<f64>::try_from(policy.decoder.log_probs(&packed, config.temperature))?.into_iter();
        for example in examples {
            total += log_probs.by_ref().take(example.completion.len()).sum::<f64>().exp();
        }
    }
    Ok(total / rows.len() as f64)
}
