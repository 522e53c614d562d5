//! The `reward` setting: terms joined by ` + `, each of them `[NAME=][WEIGHT*]JUDGE[ for SOURCE]`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

use super::{JOINT, PythonItem};

#[derive(Clone, Debug, PartialEq)]
pub enum Judge {
    Exact,
    Math,
    Model(String),
    Python(PythonItem),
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
            Some(("python", _)) => Self::Python(text.parse()?),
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
            Self::Python(function) => &function.name,
            Self::Http(_) => "http",
        }
    }

    /// Whether it compares a completion with the row's answer, and reads nothing else.
    pub fn is_rule(&self) -> bool {
        !matches!(self, Self::Model(_) | Self::Python(_) | Self::Http(_))
    }
}

impl Term {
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
            Judge::Python(function) => function.fmt(f)?,
            Judge::Http(url) => f.write_str(url)?,
            judge => f.write_str(judge.name())?,
        }
        self.source.iter().try_for_each(|source| write!(f, " for {source}"))
    }
}

/// It is empty only where an environment or an agent gives the reward, or a teacher needs none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reward {
    pub terms: Vec<Term>,
}

impl Reward {
    /// Whether it reads more of a row than the answer.
    pub fn reads_row(&self) -> bool {
        self.terms.iter().any(|term| term.source.is_some() || !term.judge.is_rule())
    }

    pub fn models(&self) -> impl Iterator<Item = &String> {
        self.terms.iter().filter_map(|term| if let Judge::Model(model) = &term.judge { Some(model) } else { None })
    }

    pub fn functions(&self) -> impl Iterator<Item = &PythonItem> {
        self.terms.iter().filter_map(|term| if let Judge::Python(item) = &term.judge { Some(item) } else { None })
    }
}

impl FromStr for Reward {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let terms: Vec<Term> =
            text.split(JOINT).filter(|_| !text.is_empty()).map(Term::parse).collect::<Result<_>>()?;
        for (index, Term { name, source, .. }) in terms.iter().enumerate() {
            let twin = terms[..index].iter().any(|other| other.name == *name && other.source == *source);
            ensure!(!twin, "two rewards are called `{name}`; name one, as in `other=...`");
        }
        Ok(Self { terms })
    }
}

impl fmt::Display for Reward {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.terms.iter().map(Term::to_string)).join(JOINT))
    }
}
