//! One episode: the model's turns, and the loop that answers them with tools.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::random::Seed;
use stagger_common::{Image, Task, image};
use stagger_task::programs::{Clock, Player, ToolReply};
use stagger_task::{CallFormat, Chat, Dialogue};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::Stage;
use super::record::{Limit, Record};
use crate::answer::{Answer, Reading};
use crate::endpoint::{Answered, Ask, Input};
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

    /// Samples the model's next turn, and records it. The run's own temperature and seed hold, whatever is asked.
    pub async fn turn(&self, ask: Ask) -> Result<Answered> {
        let Stage { config, chat, sampler, .. } = &*self.stage;
        let mut record = self.record.lock().await;
        record.take_back_if_retried(&ask.input, config.max_turns);
        let next = record
            .next(&self.stage, &ask.input, ask.answers, ask.max_tokens.unwrap_or(usize::MAX))
            .inspect_err(|error| {
                if let Some(limit) = error.downcast_ref::<Limit>() {
                    record.reach(limit.setting);
                    record.is_cut = true;
                    record.was_refused = true;
                }
            })?;
        let reading = Reading { starts_in_thought: Chat::starts_in_thought(&next.text), ..ask.reading };
        let mut sampling =
            Sampling { max_tokens: next.max_tokens, alternatives: ask.alternatives, ..self.sampling.clone() };
        sampling.stop_ids.extend(ask.stop_ids);
        sampling.grammar = reading.grammar(chat)?;
        let request = Request {
            sampled: next.sampled.clone(),
            images: ask.input.images().into(),
            task: self.task,
            cache: next.cache.watch(),
            ..Request::new(next.ids.clone(), 1, sampling, self.seed.branch(record.draws()))
        };
        let pause = self.clock.pause();
        let earliest_end = Instant::now() + SHORTEST_STREAM;
        let answers = reading.answers(chat, &**sampler, request, ask.answers).await?;
        if let Some(listener) = reading.listener.as_ref().filter(|_| !config.deterministic)
            && timeout_at(earliest_end, listener.closed()).await.is_ok()
        {
            record.expect_retry(&ask.input);
        }
        pause.finish();
        let prompt = chat.tokenizer.plain_ids(&next.ids);
        image::join(&mut record.images, ask.input.images().to_vec());
        record.add(next, &answers, if config.has_agent() { Answer::parted_message } else { Answer::message });
        Ok(Answered { prompt, answers })
    }

    /// As in TRL, the episode goes on for as long as the model calls tools.
    pub async fn play_with_tools(&self, player: &mut Player, row: &str, images: &[Image]) -> Result<()> {
        let observation = player.reset(row).await?;
        let mut dialogue = Dialogue::of_row(row, images, player.tools())?;
        if let Some(observation) = observation {
            let text = observation.with_markers(&self.stage.chat.tokenizer, &mut dialogue.images)?;
            dialogue.observe(&text);
        }
        loop {
            // As in TRL, which knows of no thinking in Llama 3's format.
            let is_raw = self.stage.chat.format == CallFormat::Bare;
            let reading = Reading { tools: dialogue.tools.clone(), is_raw, ..Reading::default() };
            let answer = match self.turn(Ask::new(Input::Chat(dialogue.clone()), reading)).await {
                Ok(mut answered) => answered.answers.remove(0),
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
            dialogue.messages.extend(self.replies(player, &answer, &mut dialogue.images).await?);
        }
        let (score, copy) = player.finish().await?;
        let mut record = self.record.lock().await;
        record.score(score);
        record.counts.environment = copy;
        Ok(())
    }

    /// A turn's calls run one after another, so that an environment sees them in order.
    async fn replies(&self, player: &mut Player, answer: &Answer, images: &mut Vec<Image>) -> Result<Vec<Value>> {
        let message = |index: usize, name: &str, text: String| json!({"role": "tool", "name": name, "tool_call_id": answer.call_id(index), "content": text});
        let mut replies = Vec::from_iter(
            answer.said.malformed.iter().map(|cause| message(0, "unknown", ToolReply::error(cause).text)),
        );
        for (index, call) in answer.said.calls.iter().enumerate() {
            let (mut reply, used) = player.call(call, &answer.said.written[index]).await?;
            let mut record = self.record.lock().await;
            record.counts.tool_errors += u32::from(reply.error.is_some());
            record.counts.tool_uses.extend(used);
            if let Some((end, _)) = reply.text.char_indices().nth(self.stage.config.episodes.max_tool_chars) {
                reply.text.replace_range(end.., "\n[the rest is cut]");
                record.reach("episodes.max_tool_chars");
            }
            replies.push(message(index, &call.name, reply.with_markers(&self.stage.chat.tokenizer, images)?));
        }
        Ok(replies)
    }
}
