//! Scores a completion's text against its row's answer.

mod math;

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reward {
    /// 1 if the completion is the answer, apart from white space around either.
    Exact,
    /// 1 if the completion's final answer has the answer's value.
    Math,
}

impl Reward {
    pub fn named(name: &str) -> Result<Self> {
        match name {
            "exact" => Ok(Self::Exact),
            "math" => Ok(Self::Math),
            _ => bail!("there is no reward `{name}`; use `exact` or `math`"),
        }
    }

    pub fn score(&self, completion: &str, answer: &str) -> f64 {
        f64::from(match self {
            Self::Exact => completion.trim() == answer.trim(),
            Self::Math => math::is_right(completion, answer),
        })
    }
}
