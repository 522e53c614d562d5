//! A run's folder, where a model is asked for, stands for the model that the run exported.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::records::{CONFIG_FILE, LOGS_FOLDER, MODEL_FOLDER};

/// A model's own folder may hold a run too, and is then still that model.
pub fn is_run(name: &str) -> bool {
    let has = |file: &str| Path::new(name).join(file).exists();
    has(CONFIG_FILE) && (has(MODEL_FOLDER) || has(LOGS_FOLDER)) && !has("config.json") && !has("adapter_config.json")
}

/// The folder of the run's model.
pub fn of(run: &str) -> Result<String> {
    let folder = Path::new(run).join(MODEL_FOLDER);
    ensure!(
        folder.is_dir(),
        "this run has not finished, so it has no model yet; `launch export {run} --out DIR` makes one of its last checkpoint"
    );
    Ok(folder.to_string_lossy().into_owned())
}
