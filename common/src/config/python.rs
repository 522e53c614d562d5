//! The settings that name the user's own Python: `tools`, `env`, `agent`, and the functions of `loss` and `advantage`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use super::{CALCULATOR, JOINT};

/// A function or a class, as `python:FILE:NAME` or `python:MODULE:NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct PythonItem {
    /// Or the name of a module.
    pub file: String,
    pub name: String,
}

impl PythonItem {
    /// Whether an item's `file` is a name for `import`. A file's name ends in `.py`, or has a folder before it.
    pub fn is_module(file: &str) -> bool {
        let is_identifier = |part: &str| {
            part.starts_with(|c: char| !c.is_numeric()) && part.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        !file.ends_with(".py") && file.split('.').all(is_identifier)
    }
}

impl FromStr for PythonItem {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':'));
        let (file, name) =
            parts.context("it must be python:FILE:FUNCTION or python:MODULE:FUNCTION, or end in a class")?;
        Ok(Self { file: file.into(), name: name.into() })
    }
}

impl fmt::Display for PythonItem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "python:{}:{}", self.file, self.name)
    }
}

/// One item, if the setting is not empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Python(pub Option<PythonItem>);

impl Python {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

impl FromStr for Python {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse).transpose().map(Self)
    }
}

impl fmt::Display for Python {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|item| item.fmt(f))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Tool {
    Calculator,
    Python(PythonItem),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tools(pub Vec<Tool>);

impl Tools {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Tools {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let tool = |text: &str| if text == CALCULATOR { Ok(Tool::Calculator) } else { text.parse().map(Tool::Python) };
        text.split(JOINT).map(str::trim).filter(|text| !text.is_empty()).map(tool).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for Tools {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = |tool: &Tool| if let Tool::Python(item) = tool { item.to_string() } else { CALCULATOR.into() };
        f.write_str(&Vec::from_iter(self.0.iter().map(text)).join(JOINT))
    }
}

/// A class, as `[NAME=]python:FILE:CLASS`.
#[derive(Clone, Debug, PartialEq)]
pub struct Environment {
    given_name: Option<String>,
    pub class: PythonItem,
}

impl Environment {
    /// What a row's `environment` calls it.
    pub fn name(&self) -> &str {
        self.given_name.as_ref().unwrap_or(&self.class.name)
    }
}

/// Before the id of an installed taskset of the `verifiers` package, in `env` and in `data`.
pub const VERIFIERS: &str = "verifiers:";

/// Any number of classes, or else one taskset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Environments {
    pub classes: Vec<Environment>,
    pub taskset: Option<String>,
}

impl Environments {
    pub fn is_empty(&self) -> bool {
        self.classes.is_empty() && self.taskset.is_none()
    }

    /// As in TRL, a lone environment with no name plays every row, whatever its columns.
    pub fn are_picked(&self) -> bool {
        self.classes.len() > 1 || self.classes.iter().any(|own| own.given_name.is_some())
    }

    /// The index of the one that plays a row with this `environment`, if there are any.
    pub fn pick(&self, named: Option<&str>) -> Result<Option<usize>> {
        if !self.are_picked() {
            return Ok((!self.classes.is_empty()).then_some(0));
        }
        let names = Vec::from_iter(self.classes.iter().map(Environment::name));
        let named = named.with_context(|| format!("the row needs an `environment`, to pick one of {names:?}"))?;
        let found = names.iter().position(|name| *name == named.trim());
        found.map(Some).with_context(|| {
            format!("the row's `environment` is {named:?}, and there are {names:?}; name one as in `--env NAME=python:FILE:CLASS`")
        })
    }
}

impl FromStr for Environments {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(id) = text.split(JOINT).find_map(|part| part.trim().strip_prefix(VERIFIERS)) {
            ensure!(!text.contains(JOINT), "a taskset plays all rows, so it must be the only environment");
            ensure!(!id.is_empty(), "it must be verifiers:ID, with the id of an installed taskset");
            return Ok(Self { classes: Vec::new(), taskset: Some(id.into()) });
        }
        let mut written: Vec<String> = Vec::new();
        for part in text.split(JOINT).filter(|part| !part.trim().is_empty()) {
            match written.last_mut() {
                // A path may have the joint in it.
                Some(last) if !part.contains("python:") => last.extend([JOINT, part]),
                _ => written.push(part.into()),
            }
        }
        let mut all: Vec<Environment> = Vec::new();
        for text in written.iter().map(|text| text.trim()) {
            let named = text.split_once('=').filter(|_| !text.starts_with("python:"));
            let class = named.map_or(text, |(_, class)| class.trim()).parse()?;
            let new = Environment { given_name: named.map(|(name, _)| name.trim().into()), class };
            ensure!(
                all.iter().all(|other| other.name() != new.name()),
                "two environments are called `{}`; name each as in NAME=python:FILE:CLASS",
                new.name()
            );
            all.push(new);
        }
        Ok(Self { classes: all, taskset: None })
    }
}

impl fmt::Display for Environments {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = |Environment { given_name, class }: &Environment| match given_name {
            Some(name) => format!("{name}={class}"),
            None => class.to_string(),
        };
        let taskset = self.taskset.iter().map(|id| format!("{VERIFIERS}{id}"));
        f.write_str(&Vec::from_iter(self.classes.iter().map(text).chain(taskset)).join(JOINT))
    }
}
