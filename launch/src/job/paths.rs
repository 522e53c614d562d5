//! The settings that name files and folders.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::{DataSource, Judge, PythonItem, Sources, keys};
use stagger_common::terminal::warn;
use stagger_model::Source;

/// Makes each local path hold from any folder.
pub fn anchor(config: &mut Config) -> Result<()> {
    let absolute = |path: &str| Ok(std::path::absolute(path)?.to_string_lossy().into_owned());
    let anchored = |place: &str| match place {
        _ if DataSource::is_local(place) => absolute(place),
        _ if DataSource::is_glob(place) => {
            let here = glob::Pattern::escape(&std::env::current_dir()?.to_string_lossy());
            Ok(Path::new(&here).join(place).to_string_lossy().into_owned())
        }
        _ => Ok(place.into()),
    };
    data_settings(config).into_iter().try_for_each(|data| data.relocate(anchored))?;
    change_others(config, |path| {
        if path != Source::TINY && Path::new(path).exists() { absolute(path) } else { Ok(path.into()) }
    })
}

/// Each file, folder or glob of this machine that anchored settings name.
pub fn local(config: &Config) -> Result<Vec<PathBuf>> {
    let (mut config, found) = (config.clone(), RefCell::new(Vec::new()));
    let note = |place: &str| {
        found.borrow_mut().extend(Some(PathBuf::from(place)).filter(|path| path.is_absolute()));
        Ok(place.into())
    };
    data_settings(&mut config).into_iter().try_for_each(|data| data.relocate(note))?;
    change_others(&mut config, note)?;
    Ok(found.into_inner())
}

/// Finds again each input that has moved along with its run, whose folder was `before` and is `now`.
pub fn follow(config: &mut Config, before: &Path, now: &Path) -> Result<()> {
    let moved = |path: &str, is_there: fn(&str) -> bool| {
        let guess = |(before, now): (&Path, &Path)| {
            now.join(Path::new(path).strip_prefix(before).ok()?).to_str().map(str::to_owned)
        };
        let mut guesses = before.ancestors().zip(now.ancestors()).filter_map(guess);
        if is_there(path) { None } else { guesses.find(|guess| is_there(guess)) }.unwrap_or(path.into())
    };
    for data in data_settings(config) {
        data.relocate(|place| Ok(moved(place, DataSource::is_present)))?;
    }
    change_others(config, |path| Ok(moved(path, |path| Path::new(path).exists())))
}

/// The settings apart from where the models, the data and the rewards are found, and from the keys to those.
pub fn without_places(config: &Config) -> Result<Config> {
    const SOMEWHERE: &str = "somewhere";
    let mut config = config.without_keys();
    for data in data_settings(&mut config) {
        // Shares are no part of where the rows are. Without any, the rows may lie in any number of files.
        let sources = data.all.iter().take(if data.has_shares() { usize::MAX } else { 1 });
        *data =
            Sources::of(sources.map(|source| DataSource { share: source.share, place: SOMEWHERE.into() }).collect());
    }
    change_others(&mut config, |path| Ok(if path.is_empty() { "" } else { SOMEWHERE }.into())).map(|()| config)
}

/// Each model that a run reads, by the job that it has.
pub fn models(config: &Config) -> Vec<(String, String)> {
    let mut models = Vec::from(
        [("model", &config.model), ("critic", &config.critic.model), ("teacher", &config.teacher)]
            .map(|(job, model)| (job.to_owned(), model.clone())),
    );
    for (index, term) in config.reward.terms.iter().enumerate().filter(|_| !config.algo.is_supervised()) {
        if let Judge::Model(model) = &term.judge {
            models.push((format!("reward {}", index + 1), model.clone()));
        }
    }
    models.into_iter().filter(|(_, model)| !model.is_empty()).collect()
}

/// The files or modules of the Python rewards, then of the tools, the environment and the agent, and then of the loss and the advantage.
pub fn reward_files(config: &Config) -> Vec<&str> {
    let programs = config.programs().into_iter().map(|(_, item)| item);
    let all =
        config.reward.functions().chain(programs).chain(&config.loss.function.0).chain(&config.advantage.function.0);
    all.filter(|_| !config.algo.is_supervised()).map(|item| item.file.as_str()).collect()
}

/// A key may be renewed, but what looks like one might be some other parameter.
pub fn warn_of_new_keys(before: &Config, now: &Config) {
    let [before_text, now_text] = [before, now].map(|config| config.reward.to_string());
    if keys::found_in(&before_text) != keys::found_in(&now_text) && !before_text.contains(keys::MARK) {
        warn(format!("a hidden part of `{}` has changed, and is taken to be only a key", now.reward));
    }
}

fn data_settings(config: &mut Config) -> [&mut Sources; 3] {
    [&mut config.data, &mut config.eval.data, &mut config.pretrain.data]
}

pub fn change_all(config: &mut Config, change: impl Fn(&str) -> Result<String>) -> Result<()> {
    data_settings(config).into_iter().try_for_each(|data| data.relocate(&change))?;
    change_others(config, change)
}

/// Every path but the data's, which may be several, or a glob.
pub fn change_others(config: &mut Config, change: impl Fn(&str) -> Result<String>) -> Result<()> {
    let change_each =
        |paths: Vec<&mut String>| paths.into_iter().try_for_each(|path| change(path).map(|new| *path = new));
    let is_file = |file: &&mut String| !PythonItem::is_module(file);
    change_each(config.servers_files().into_iter().filter(is_file).collect())?;
    let Config { model, teacher, tls, critic, reward, rewards, loss, advantage, .. } = config;
    let mut paths = vec![model, teacher, &mut critic.model, &mut tls.certificate, &mut tls.key, &mut tls.authority];
    for term in &mut reward.terms {
        if let Judge::Model(model) = &mut term.judge {
            paths.push(model);
        }
    }
    // A bare name is looked up on the PATH.
    paths.extend(Some(&mut rewards.python).filter(|python| python.contains('/')));
    paths
        .extend(loss.function.0.iter_mut().chain(&mut advantage.function.0).map(|item| &mut item.file).filter(is_file));
    change_each(paths)
}
