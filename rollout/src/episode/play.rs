//! One episode: the model's turns, and the loop that answers them with tools.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::Task;
use stagger_common::random::Seed;
use stagger_task::programs::{Player, ToolReply};
use stagger_task::{Chat, Dialogue};
use tokio::sync::Mutex;

use super::Stage;
use super::clock::Clock;
use super::record::{Limit, Record};
use crate::answer::{Answer, Reading};
use crate::sampler::Request;
use crate::sampling::Sampling;

pub struct Episode {
    pub stage: Arc<Stage>,
    pub task: Option<Task>,
    pub sampling: Sampling,
    /// Turn `i` draws from branch `i`.
    pub seed: Seed,
    /// Held for the whole of a turn, so that an episode has one at a time.
    pub record: Mutex<Record>,
    pub clock: Clock,
}

impl Episode {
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
        let next = record.next(config, chat, *context, dialogue, wanted).inspect_err(|error| {
            if let Some(limit) = error.downcast_ref::<Limit>() {
                record.reach(limit.setting);
                record.is_cut = true;
            }
        })?;
        // The prompt's last token goes through the decode path, so the episodes of a group can share all the rest.
        let (prompt, history) = next.ids.split_at(next.opening - 1);
        let sampling = Sampling { max_tokens: next.max_tokens, alternatives, ..self.sampling.clone() };
        let request = Request {
            history: history.to_vec(),
            task: self.task,
            cache: next.cache.watch(),
            ..Request::new(prompt.to_vec(), 1, sampling, self.seed.branch(record.counts.turns.into()))
        };
        let reading = Reading { starts_in_thought: Chat::starts_in_thought(&next.text), ..reading };
        let pause = self.clock.pause();
        let answer = reading.answer(chat, &**sampler, request).await?;
        pause.finish();
        let ids = next.ids.clone();
        record.add(next, dialogue, &answer);
        Ok((ids, answer))
    }

    /// As in TRL, the episode goes on for as long as the model calls tools.
    pub async fn play_with_tools(&self, player: &mut Player, row: &str) -> Result<()> {
        let mut dialogue = Dialogue::of_row(row, &self.stage.programs.found.tools)?;
        if let Some(observation) = player.reset(row).await? {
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
        if let Some(ending) = player.finish().await? {
            let counts = &mut self.record.lock().await.counts;
            counts.own_reward = ending.reward;
            counts.environment = ending.attributes;
        }
        Ok(())
    }

    /// A turn's calls run one after another, so that an environment sees them in order.
    async fn replies(&self, player: &mut Player, answer: &Answer) -> Result<Vec<Value>> {
        let message = |index: usize, name: &str, text: String| json!({"role": "tool", "name": name, "tool_call_id": answer.call_id(index), "content": text});
        let mut replies = Vec::from_iter(
            answer.said.malformed.iter().map(|cause| message(0, "unknown", ToolReply::error(cause).text)),
        );
        for (index, call) in answer.said.calls.iter().enumerate() {
            let ToolReply { mut text, failed } = player.call(call).await?;
            let mut record = self.record.lock().await;
            record.counts.tool_errors += u32::from(failed);
            if let Some((end, _)) = text.char_indices().nth(self.stage.config.episodes.max_tool_chars) {
                text.replace_range(end.., "\n[the rest is cut]");
                record.reach("episodes.max_tool_chars");
            }
            replies.push(message(index, &call.name, text));
        }
        Ok(replies)
    }
}
