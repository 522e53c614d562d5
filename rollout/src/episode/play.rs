//! One episode: the model's turns, and the loop that answers them with tools.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::Task;
use stagger_common::random::Seed;
use stagger_task::programs::{Clock, Player, ToolReply};
use stagger_task::{CallFormat, Chat, Dialogue};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::record::{Limit, Record};
use super::{Stage, thinking};
use crate::answer::{Answer, Reading};
use crate::sampler::Request;
use crate::sampling::Sampling;

/// No stream ends sooner than this, so that a client that leaves one is seen to, however fast the model is.
const SHORTEST_STREAM: Duration = Duration::from_millis(200);

pub struct Episode {
    pub stage: Arc<Stage>,
    pub task: Option<Task>,
    pub sampling: Sampling,
    /// Each answer that is sampled draws from the next branch.
    pub seed: Seed,
    /// Held for the whole of a turn, so that an episode has one at a time.
    pub record: Mutex<Record>,
    pub clock: Arc<Clock>,
}

impl Episode {
    pub fn new(stage: Arc<Stage>, task: Option<Task>, sampling: Sampling, seed: Seed) -> Arc<Self> {
        Arc::new(Self { stage, task, sampling, seed, record: Mutex::default(), clock: Arc::new(Clock::start()) })
    }

    /// Samples the model's next turn in `dialogue`, and records it. Also gives the ids that the model saw.
    pub async fn turn(
        &self,
        dialogue: &Dialogue,
        reading: Reading,
        wanted: usize,
        alternatives: usize,
    ) -> Result<(Vec<u32>, Answer)> {
        let Stage { config, chat, context, sampler, .. } = &*self.stage;
        let mut record = self.record.lock().await;
        record.take_back_if_retried(dialogue, config.max_turns);
        let next = record.next(config, chat, *context, dialogue, wanted).inspect_err(|error| {
            if let Some(limit) = error.downcast_ref::<Limit>() {
                record.reach(limit.setting);
                record.is_cut = true;
                record.was_refused = true;
            }
        })?;
        // The prompt's last token goes through the decode path, so the episodes of a group can share all the rest.
        let (prompt, history) = next.ids.split_at(next.opening - 1);
        let sampling = Sampling { max_tokens: next.max_tokens, alternatives, ..self.sampling.clone() };
        let request = Request {
            history: history.to_vec(),
            task: self.task,
            cache: next.cache.watch(),
            ..Request::new(prompt.to_vec(), 1, sampling, self.seed.branch(record.draws()))
        };
        let reading = Reading { starts_in_thought: Chat::starts_in_thought(&next.text), ..reading };
        let pause = self.clock.pause();
        let earliest_end = Instant::now() + SHORTEST_STREAM;
        let answer = reading.answer(chat, &**sampler, request).await?;
        if let Some(listener) = reading.listener.as_ref().filter(|_| !config.deterministic)
            && timeout_at(earliest_end, listener.closed()).await.is_ok()
        {
            record.expect_retry(dialogue);
        }
        pause.finish();
        let ids = next.ids.clone();
        let mut message = answer.message();
        // As in TRL, which knows of no thinking in Llama 3's format.
        if self.stage.agents.is_none() && chat.format != CallFormat::Bare {
            thinking::set_apart(&mut message, reading.starts_in_thought);
        }
        record.add(next, dialogue, &answer, message);
        Ok((ids, answer))
    }

    /// As in TRL, the episode goes on for as long as the model calls tools.
    pub async fn play_with_tools(&self, player: &mut Player, row: &str) -> Result<()> {
        let observation = player.reset(row).await?;
        let mut dialogue = Dialogue::of_row(row, player.tools())?;
        if let Some(observation) = observation {
            dialogue.observe(&observation);
        }
        loop {
            let reading = Reading { tools: dialogue.tools.clone(), ..Reading::default() };
            let answer = match self.turn(&dialogue, reading, usize::MAX, 0).await {
                Ok((_, answer)) => answer,
                Err(error) if error.is::<Limit>() && self.record.lock().await.has_turns() => {
                    self.record.lock().await.add_unread(&dialogue);
                    break;
                }
                Err(error) => return Err(error),
            };
            if answer.is_cut() || (answer.said.calls.is_empty() && answer.said.malformed.is_none()) {
                break;
            }
            dialogue.messages.push(answer.message());
            dialogue.messages.extend(self.replies(player, &answer).await?);
        }
        let (score, copy) = player.finish().await?;
        let mut record = self.record.lock().await;
        record.score(score);
        record.counts.environment = copy;
        Ok(())
    }

    /// A turn's calls run one after another, so that an environment sees them in order.
    async fn replies(&self, player: &mut Player, answer: &Answer) -> Result<Vec<Value>> {
        let message = |index: usize, name: &str, text: String| json!({"role": "tool", "name": name, "tool_call_id": answer.call_id(index), "content": text});
        let mut replies = Vec::from_iter(
            answer.said.malformed.iter().map(|cause| message(0, "unknown", ToolReply::error(cause).text)),
        );
        for (index, call) in answer.said.calls.iter().enumerate() {
            let (ToolReply { mut text, error }, used) = player.call(call, &answer.said.written[index]).await?;
            let mut record = self.record.lock().await;
            record.counts.tool_errors += u32::from(error.is_some());
            record.counts.tool_uses.extend(used);
            if let Some((end, _)) = text.char_indices().nth(self.stage.config.episodes.max_tool_chars) {
                text.replace_range(end.., "\n[the rest is cut]");
                record.reach("episodes.max_tool_chars");
            }
            replies.push(message(index, &call.name, text));
        }
        Ok(replies)
    }
}
