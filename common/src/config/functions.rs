//! The settings that put the user's own Python into the learner: `loss.function` and `advantage.function`.

use anyhow::Result;

use super::{Config, PythonItem};

fn item(key: &str, setting: &str) -> Result<Option<PythonItem>> {
    (!setting.is_empty()).then(|| PythonItem::parse(key, setting)).transpose()
}

#[doc(hidden)]
impl Config {
    pub fn python_loss(&self) -> Result<Option<PythonItem>> {
        item("loss", &self.loss.function)
    }

    pub fn python_advantage(&self) -> Result<Option<PythonItem>> {
        item("advantage", &self.advantage.function)
    }

    /// Gives the file of each of the two another path.
    pub fn move_learner_functions(&mut self, change: impl Fn(&str) -> Result<String>) -> Result<()> {
        for (key, setting) in [("loss", &mut self.loss.function), ("advantage", &mut self.advantage.function)] {
            if let Some(item) = item(key, setting)? {
                *setting = PythonItem { file: change(&item.file)?, ..item }.to_string();
            }
        }
        Ok(())
    }
}
