//! What a reward, an environment or an agent says of one sample.

use serde::{Deserialize, Deserializer};
use stagger_common::Logged;

#[derive(Default, Deserialize)]
pub struct Score {
    /// Absent where it chose to give none.
    pub value: Option<f64>,
    #[serde(deserialize_with = "triples")]
    pub logged: Vec<Logged>,
}

impl From<Option<f64>> for Score {
    fn from(value: Option<f64>) -> Self {
        Self { value, logged: Vec::new() }
    }
}

fn triples<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Logged>, D::Error> {
    let triples = Vec::<(String, String, f64)>::deserialize(from)?;
    Ok(triples.into_iter().map(|(name, json, weight)| Logged { name, json, weight }).collect())
}
