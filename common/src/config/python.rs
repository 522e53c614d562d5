//! The settings that name the user's own Python: `tools`, `env`, `agent`, and the functions of `loss` and `advantage`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

use super::{CALCULATOR, JOINT};

/// A function or a class, as `python:FILE:NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct PythonItem {
    pub file: String,
    pub name: String,
}

impl FromStr for PythonItem {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':'));
        let (file, name) = parts.context("it must be python:FILE:FUNCTION, or python:FILE:CLASS for a class")?;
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
