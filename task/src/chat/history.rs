//! Whether a conversation goes on from an earlier exchange, and which ids it then adds.
//!
//! Sampled ids are never made again from their text, which could give other ids. So the next prompt is the ids so far,
//! followed by those of whatever the template writes after the model's turn.

use anyhow::Result;
use serde_json::Value;

use super::{Chat, Dialogue, END_OF_THINKING, ToolCall, before_thinking, content};
use crate::vision::marker;

/// One request to the model, and its answer.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// The messages, and their text as the template wrote it.
    pub asked: Vec<Value>,
    pub prompt: String,
    pub sampled: Vec<u32>,
    /// The message that the sampled ids were read as.
    pub answer: Value,
}

impl Chat {
    /// The ids that lead from `last` to the model's next turn in `dialogue`, whose text is `prompt`. There are none if
    /// the agent or the template has changed anything that the model saw or wrote.
    pub fn extension(&self, last: &Exchange, dialogue: &Dialogue, prompt: &str) -> Result<Option<Vec<u32>>> {
        let written = self.tokenizer.show(&last.sampled);
        let as_written = prompt.strip_prefix(&last.prompt).and_then(|rest| rest.strip_prefix(&written));
        let added = as_written.or_else(|| self.after_respelled_turn(last, dialogue, prompt));
        let Some(added) = added.filter(|added| !added.is_empty()) else { return Ok(None) };
        let last_token = self.tokenizer.show(&last.sampled[last.sampled.len() - 1..]);
        self.tokenizer.encode_after(&last_token, added).map(Some)
    }

    /// A template may spell the same turn otherwise: it trims text, and writes a call's JSON in its own way.
    fn after_respelled_turn<'a>(&self, last: &Exchange, dialogue: &Dialogue, prompt: &'a str) -> Option<&'a str> {
        let (echo, said) = (dialogue.messages.get(last.asked.len())?, &last.answer);
        let is_same = echo["role"] == "assistant"
            && content(echo).trim() == content(said).trim()
            && ToolCall::all_in(echo) == ToolCall::all_in(said);
        let rest = prompt.strip_prefix(before_thinking(&last.prompt)).filter(|_| is_same)?;
        let quoted = self.tokenizer.stop_tokens_in(&self.tokenizer.quoting.special.quote(echo).to_string()).len();
        let stop = self.tokenizer.stop_tokens_in(rest).into_iter().nth(quoted)?;
        let (turn, next) = (letters(&rest[..stop.start]), dialogue.messages.get(last.asked.len() + 1).map(content));
        // With no stop token of its own, the turn would seem to run on through the next message.
        let after = letters(&rest[stop.end..]);
        let runs_on = next.into_iter().flat_map(marker::around).any(|text| !after.contains(&letters(text)));
        let has_stopped = last.sampled.last().is_some_and(|id| self.tokenizer.stop_ids().contains(id));
        let thought = said["reasoning_content"].as_str().unwrap_or_default();
        let is_whole = turn.contains(&letters(thought)) && turn.contains(&letters(content(said)));
        (is_whole && !runs_on).then(|| &rest[if has_stopped { stop.end } else { stop.start }..])
    }

    /// Whether the model's turn after this text starts inside a block of thinking.
    pub fn starts_in_thought(prompt: &str) -> bool {
        prompt.trim_end().ends_with("<think>")
    }
}

/// What a text says, whatever its spacing, its quoting and its tags for thinking.
fn letters(text: &str) -> String {
    let bare = text.replace("<think>", "").replace(END_OF_THINKING, "");
    let unquoted = bare.replace("\\n", "").replace("\\t", "").replace("\\r", "");
    unquoted.chars().filter(|c| c.is_alphanumeric()).collect()
}
