//! The rows and functions that Python stored in another run's `inputs/`. A branch takes its own copies of those that it uses, so
//! that its parent can be deleted.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use stagger_common::Config;
use stagger_common::config::Overrides;
use stagger_common::records::CONFIG_FILE;
use stagger_lab::sweep::MANIFEST_FILE;

use crate::job::paths;

/// The folder of such a file's run, and its place within that: `inputs/DIGEST/NAME`.
fn split(path: &str) -> Option<(&Path, &Path)> {
    let run = Path::new(path).ancestors().nth(3)?;
    let within = Path::new(path).strip_prefix(run).ok()?;
    within.starts_with("inputs").then_some((run, within))
}

fn own_copy(within: &Path, out: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(out)?.join(within))
}

/// Gives the branch in `out` its copies, and points its `config` at them.
pub fn copy_inputs(config: &mut Config, out: &Path) -> Result<()> {
    let is_ours = |run: &Path| run.join(CONFIG_FILE).exists() || run.join(MANIFEST_FILE).exists();
    paths::change_all(config, |path| {
        let Some((_, within)) = split(path).filter(|(run, _)| is_ours(run) && Path::new(path).is_file()) else {
            return Ok(path.into());
        };
        let own = own_copy(within, out)?;
        let write = || {
            own.parent().into_iter().try_for_each(std::fs::create_dir_all)?;
            let partial = own.with_extension("partial");
            std::fs::copy(path, &partial).and_then(|_| std::fs::rename(&partial, &own))
        };
        if !own.exists() {
            write().with_context(|| format!("cannot copy {path} to {}", own.display()))?;
        }
        Ok(own.to_string_lossy().into_owned())
    })
}

/// A sweep and a batch job give a branch its first settings at each start, and those still name the parent's files.
pub fn prefer_own_inputs(mut given: Overrides, out: &Path) -> Result<Overrides> {
    let before = given.resolve()?;
    let mut config = before.clone();
    paths::change_all(&mut config, |path| {
        let own = split(path).filter(|_| before.parent().is_some()).map(|(_, within)| own_copy(within, out));
        Ok(own.transpose()?.filter(|own| own.is_file()).map_or(path.into(), |own| own.to_string_lossy().into_owned()))
    })?;
    for ((setting, now), (_, earlier)) in config.values().into_iter().zip(before.values()) {
        if now != earlier {
            given.insert(&setting.key, now)?;
        }
    }
    Ok(given)
}

/// The settings apart from which run holds those files.
pub fn without_runs(config: &Config) -> Result<Config> {
    let mut config = config.clone();
    paths::change_all(
        &mut config,
        |path| Ok(split(path).map_or(path.into(), |(_, own)| own.to_string_lossy().into())),
    )?;
    Ok(config)
}
