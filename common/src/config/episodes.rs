//! The settings that make a sample an episode of several turns: `tools`, `env` and `agent`.

use std::fmt;

use anyhow::{Context, Result, ensure};

use super::{Config, Term};

/// The name of the built-in tool, and of the built-in task that needs it.
pub const CALCULATOR: &str = "calculator";
/// What `episodes.max_tokens = 0` leaves in each turn for a tool's reply and the template's own tokens.
const OBSERVED_A_TURN: usize = 256;

/// A function or a class, as `python:FILE:NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct PythonItem {
    pub file: String,
    pub name: String,
}

impl PythonItem {
    pub(super) fn parse(key: &str, text: &str) -> Result<Self> {
        let parts = text.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':'));
        let kind = if key == "env" { "CLASS" } else { "FUNCTION" };
        let (file, name) = parts.with_context(|| format!("`{key}` is `{text}`, and must be python:FILE:{kind}"))?;
        Ok(Self { file: file.into(), name: name.into() })
    }
}

impl fmt::Display for PythonItem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "python:{}:{}", self.file, self.name)
    }
}

fn entries(setting: &str) -> impl Iterator<Item = &str> {
    setting.split(Term::JOINT).map(str::trim).filter(|entry| !entry.is_empty())
}

#[doc(hidden)]
impl Config {
    pub fn has_episodes(&self) -> bool {
        !self.tools.is_empty() || self.has_own_prompts()
    }

    /// An environment or an agent writes its own prompts, so a row needs none.
    pub fn has_own_prompts(&self) -> bool {
        !self.env.is_empty() || !self.agent.is_empty()
    }

    pub fn has_calculator(&self) -> bool {
        entries(&self.tools).any(|tool| tool == CALCULATOR)
    }

    /// Each with the key of its setting.
    pub fn python_items(&self) -> Result<Vec<(&'static str, PythonItem)>> {
        let tools = entries(&self.tools).filter(|tool| *tool != CALCULATOR).map(|tool| ("tools", tool));
        let others = [("env", self.env.trim()), ("agent", self.agent.trim())];
        let all = tools.chain(others.into_iter().filter(|(_, text)| !text.is_empty()));
        all.map(|(key, text)| Ok((key, PythonItem::parse(key, text)?))).collect()
    }

    /// Gives the file of each of those another path.
    pub fn move_python_items(&mut self, mut change: impl FnMut(&str) -> Result<String>) -> Result<()> {
        for (key, setting) in [("tools", &mut self.tools), ("env", &mut self.env), ("agent", &mut self.agent)] {
            let moved = entries(setting).map(|entry| {
                if entry == CALCULATOR {
                    return Ok(entry.to_owned());
                }
                let item = PythonItem::parse(key, entry)?;
                Ok(PythonItem { file: change(&item.file)?, ..item }.to_string())
            });
            *setting = moved.collect::<Result<Vec<_>>>()?.join(Term::JOINT);
        }
        Ok(())
    }

    /// The most tokens that may follow a sample's prompt, sampled or observed.
    pub fn longest_sample(&self) -> usize {
        match self.episodes.max_tokens {
            _ if !self.has_episodes() => self.max_new_tokens,
            0 => self.max_turns * (self.max_new_tokens + OBSERVED_A_TURN),
            limit => limit,
        }
    }

    /// The most of those that the model itself may write.
    pub fn most_sampled_tokens(&self) -> usize {
        self.longest_sample().min(self.max_turns * self.max_new_tokens)
    }

    /// How many episodes a server keeps going at once. A group is never split.
    pub fn episodes_in_flight(&self) -> usize {
        self.episodes.in_flight.max(self.largest_group())
    }

    pub(super) fn check_episodes(&self) -> Result<()> {
        self.python_items()?;
        ensure!(
            self.stop.is_empty() || !self.has_episodes(),
            "`--stop` is for single completions; in episodes, an `--agent` gives `stop` with each request"
        );
        ensure!(
            self.agent.is_empty() || (self.tools.is_empty() && self.env.is_empty()),
            "an agent calls its own tools; leave out `--tools` and `--env`, or `--agent`"
        );
        Ok(())
    }
}
