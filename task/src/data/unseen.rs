//! A row that the model cannot be shown whole would teach something else than it means, so it is refused.

use anyhow::{Result, bail};
use stagger_common::config::Unseen;

use super::Reader;
use super::layout::Columns;
use crate::conversation::Conversation;
use crate::{Prompt, Variables};

const MEDIA: &str = "the model is not shown the row's images, sounds or videos";

impl Reader<'_> {
    /// Gives `loss` back as a warning, if the user has allowed it.
    pub(super) fn allowed(&self, loss: Option<&'static str>) -> Result<Option<&'static str>> {
        match loss {
            Some(loss) if self.config.prompts.unseen == Unseen::Error => bail!(
                "{loss}; use a model whose template writes that, or put it into the messages' text, \
                 or set `prompts.unseen=drop` to go on without it"
            ),
            loss => Ok(loss),
        }
    }

    /// An agent's row is its own business.
    pub(super) fn unseen_media(&self, columns: &Columns) -> Result<Option<&'static str>> {
        match columns.media().filter(|_| !self.config.has_agent()) {
            Some(name) if self.config.prompts.unseen == Unseen::Error => {
                let why = match self.tokenizer.vision() {
                    Err(cause) => cause.to_string(),
                    Ok(_) if self.shows_images() => {
                        "images must be in a column `image` or `images`, beside a prompt".into()
                    }
                    Ok(_) => "`prompts.images` is false".into(),
                };
                bail!("{MEDIA}, in `{name}`: {why}; if the text is enough, set `prompts.unseen=drop`")
            }
            found => Ok(found.map(|_| MEDIA)),
        }
    }

    /// In an episode, whatever the template leaves out is written into the messages.
    pub(super) fn unseen_in_prompt(&self, prompt: &Prompt, variables: &Variables) -> Result<Option<&'static str>> {
        let Prompt::Chat(messages) = prompt else { return Ok(None) };
        if self.config.has_episodes() {
            return Ok(None);
        }
        self.allowed(Conversation { tokenizer: self.tokenizer, messages, variables }.unseen_before(messages.len()))
    }
}
