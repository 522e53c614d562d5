//! Turns a row into trajectories to imitate or to rank.

use anyhow::{Context, Result, bail, ensure};
use stagger_common::image::is_image;
use stagger_common::{Trajectory, TrajectoryGroup};

use super::layout::{Asked, Columns, content, joined};
use super::{Reader, Row, Use};
use crate::conversation::{Conversation, Encoded};
use crate::vision::marker;
use crate::{Prompt, Tokenizer};

const NO_ANSWER: &str = "the row has no answer; add a `completion`, or set `prompts.answer_column`";
const SAME_TEXTS: &str = "the chat template writes two different answers alike, so their order teaches nothing";

/// A prompt and one trained span.
fn completion_of(prompt: Vec<u32>, tokens: Vec<u32>) -> TrajectoryGroup {
    TrajectoryGroup { prompt, samples: vec![Trajectory::of_tokens(tokens)], ..TrajectoryGroup::default() }
}

impl Reader<'_> {
    pub(super) fn imitation(&self, columns: &Columns) -> Result<Row> {
        let Some(mut asked) = columns.prompt_to_imitate()? else {
            let text = columns.text("text")?.ok_or_else(|| columns.no_prompt())?;
            let mut prompt = self.tokenizer.encode(&Prompt::Text(text))?;
            let tokens = self.tokenizer.stopped(prompt.split_off(1))?;
            return Ok(Row { groups: vec![completion_of(prompt, tokens)], ..Row::default() });
        };
        let reply = asked.reply.take();
        let prompt = self.dress(asked);
        // A whole conversation is learned from its start. A prompt's own turns are only context.
        let (whole, first) = match (&prompt, reply, columns.completion()?) {
            (Prompt::Chat(before), Some(reply), _) => (Prompt::Chat([before, &[reply][..]].concat()), 1),
            (Prompt::Chat(turns), None, None) if turns.iter().any(|turn| turn["role"] == "assistant") => {
                ensure!(columns.turns("messages")?.is_some(), NO_ANSWER);
                (prompt.clone(), 1)
            }
            (Prompt::Text(text), _, Some(Prompt::Text(answer))) => {
                let ids = self.tokenizer.encode(&prompt)?;
                let group = completion_of(ids, self.tokenizer.encode_answer_after(text, &answer)?);
                return Ok(Row { groups: vec![group], ..Row::default() });
            }
            (Prompt::Chat(given), _, answer) => (joined(&prompt, &answer.context(NO_ANSWER)?), given.len()),
            (Prompt::Text(_), _, answer) => (joined(&prompt, &answer.context(NO_ANSWER)?), 1),
        };
        let Prompt::Chat(messages) = &whole else { bail!(NO_ANSWER) };
        let variables = columns.variables(&whole)?;
        let conversation = Conversation { tokenizer: self.tokenizer, messages, variables: &variables };
        let Encoded { groups, unseen } = conversation.encode(first)?;
        Ok(Row { groups, warning: self.allowed(unseen)?, ..Row::default() })
    }

    pub(super) fn ranking(&self, columns: &Columns) -> Result<Row> {
        let (asked, answers) = (columns.prompt()?, columns.ranking()?);
        ensure!(asked.is_some() || !columns.hides_prompt(&answers), columns.no_prompt());
        // A prompt may stand in its own column and at the start of every answer too.
        let repeated = match asked.as_ref().map(|asked| &asked.prompt) {
            Some(Prompt::Text(text)) => Some(text.clone()),
            // Its images have made a message of it.
            Some(Prompt::Chat(turns)) if marker::all_in(&content(&turns[0])).next().is_some() => {
                Some(marker::around(&content(&turns[0])).collect()).filter(|_| turns.len() == 1)
            }
            _ => None,
        };
        let repeated = repeated
            .filter(|prompt| answers.iter().all(|a| matches!(a, Prompt::Text(text) if text.starts_with(prompt))));
        let prompt = asked.map(|asked| self.dress(asked));
        let whole = |answer: Prompt| {
            let answer = match (answer, &repeated) {
                (Prompt::Text(text), Some(prompt)) => Prompt::Text(text[prompt.len()..].into()),
                (answer, _) => answer,
            };
            match prompt.as_ref().map_or(answer.clone(), |prompt| joined(prompt, &answer)) {
                chat @ Prompt::Chat(_) => self.dress(Asked { prompt: chat, is_question: true, reply: None }),
                text => text,
            }
        };
        let wholes: Vec<Prompt> = answers.into_iter().map(whole).collect();
        let variables = columns.variables(&wholes[0])?;
        let is_scored = self.usage == Use::Rank;
        let encode = if is_scored { Tokenizer::encode_to_score } else { Tokenizer::encode_finished };
        let texts = wholes.iter().map(|whole| encode(self.tokenizer, whole, &variables)).collect::<Result<Vec<_>>>()?;
        let group = if is_scored { Some(TrajectoryGroup::to_rank(&texts)) } else { TrajectoryGroup::to_prefer(&texts) };
        let group = group.context("the answers have no start in common; give the row a `prompt`")?;
        ensure!(
            !group.samples.iter().flat_map(|sample| &sample.tokens).any(|id| is_image(*id)),
            "an image stands after the place where the answers part; put it into their prompt"
        );
        let are_confused = (1..texts.len()).any(|at| texts[at] == texts[at - 1] && wholes[at] != wholes[at - 1]);
        let unseen = wholes.iter().find_map(|whole| {
            let Prompt::Chat(messages) = whole else { return None };
            let conversation = Conversation { tokenizer: self.tokenizer, messages, variables: &variables };
            conversation.unseen_before(messages.len() - 1).or_else(|| conversation.unseen_in_turn(messages.len() - 1))
        });
        let warning = self.allowed(unseen)?.or(are_confused.then_some(SAME_TEXTS));
        Ok(Row { groups: vec![group], warning, ..Row::default() })
    }
}
