//! The `reward` setting: terms joined by ` + `, each of them `[NAME=][WEIGHT*]JUDGE[ for SOURCE]`.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use super::Config;

#[derive(Clone, Debug, PartialEq)]
pub enum Judge {
    Exact,
    Math,
    Model(String),
    Python { file: String, function: String },
    Http(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub name: String,
    /// 0 only watches.
    pub weight: f64,
    pub judge: Judge,
    /// The `data_source` of the only rows that it scores.
    pub source: Option<String>,
}

impl Judge {
    fn parse(text: &str) -> Result<Self> {
        Ok(match text.split_once(':') {
            None if text.eq_ignore_ascii_case("exact") => Self::Exact,
            None if text.eq_ignore_ascii_case("math") => Self::Math,
            Some(("model", model)) => Self::Model(model.into()),
            Some(("python", rest)) => {
                let (file, function) = rest.rsplit_once(':').context("name the function too: python:FILE:FUNCTION")?;
                Self::Python { file: file.into(), function: function.into() }
            }
            Some(("http" | "https", _)) => Self::Http(text.into()),
            _ => {
                bail!("there is no reward `{text}`; use `math`, `exact`, `model:DIR`, `python:FILE:FUNCTION` or a URL")
            }
        })
    }

    fn name(&self) -> &str {
        match self {
            Self::Exact => "exact",
            Self::Math => "math",
            Self::Model(_) => "model",
            Self::Python { function, .. } => function,
            Self::Http(_) => "http",
        }
    }
}

impl Term {
    pub const JOINT: &str = " + ";

    fn parse(text: &str) -> Result<Self> {
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        let named = text.split_once('=').filter(|(name, _)| is_name(name.trim()));
        let text = named.map_or(text, |(_, rest)| rest);
        let weighted = text.split_once('*').and_then(|(weight, rest)| Some((weight.trim().parse::<f64>().ok()?, rest)));
        let (weight, text) = weighted.unwrap_or((1.0, text));
        ensure!(weight.is_finite(), "a reward's weight must be finite, not {weight}");
        // A path may hold the word too, and then goes on to a function.
        let sourced = text.rsplit_once(" for ").filter(|(_, source)| !source.contains(':'));
        let judge = Judge::parse(sourced.map_or(text, |(judge, _)| judge).trim())?;
        let source = sourced.map(|(_, source)| source.trim().to_owned());
        let name = named.map_or(judge.name(), |(name, _)| name.trim()).to_owned();
        Ok(Self { name, weight, judge, source })
    }

    /// The setting that has these terms.
    pub fn join(terms: &[Self]) -> String {
        terms.iter().map(Self::to_string).collect::<Vec<_>>().join(Self::JOINT)
    }

    /// Whether it reads more of a row than the answer.
    pub fn reads_row(&self) -> bool {
        self.source.is_some() || !matches!(self.judge, Judge::Exact | Judge::Math)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.name != self.judge.name() {
            write!(f, "{}=", self.name)?;
        }
        if self.weight != 1.0 {
            write!(f, "{}*", self.weight)?;
        }
        match &self.judge {
            Judge::Model(model) => write!(f, "model:{model}")?,
            Judge::Python { file, function } => write!(f, "python:{file}:{function}")?,
            Judge::Http(url) => f.write_str(url)?,
            judge => f.write_str(judge.name())?,
        }
        self.source.iter().try_for_each(|source| write!(f, " for {source}"))
    }
}

impl Config {
    /// Whether the run has only its teacher to learn from, and nothing scores its samples.
    #[doc(hidden)]
    pub fn is_unrewarded(&self) -> bool {
        self.reward.is_empty() && !self.teacher.is_empty() && !self.has_own_prompts()
    }

    pub fn reward_terms(&self) -> Result<Vec<Term>> {
        // An environment or an agent may give the only reward, and a teacher needs none.
        if self.reward.is_empty() && (self.has_own_prompts() || !self.teacher.is_empty()) {
            return Ok(Vec::new());
        }
        let terms: Vec<Term> = self.reward.split(Term::JOINT).map(Term::parse).collect::<Result<_>>()?;
        for (index, Term { name, source, .. }) in terms.iter().enumerate() {
            let twin = terms[..index].iter().any(|other| other.name == *name && other.source == *source);
            ensure!(!twin, "two rewards are called `{name}`; name one, as in `other=...`");
        }
        Ok(terms)
    }
}
