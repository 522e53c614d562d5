//! The settings that name files and folders.

use std::path::Path;

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::{Judge, Term, keys};
use stagger_common::terminal::warn;
use stagger_model::Source;
use stagger_task::data::files;

/// Makes each local path hold from any folder.
pub fn anchor(config: &mut Config) -> Result<()> {
    for data in data_settings(config) {
        *data = files::anchored(data)?;
    }
    change_others(config, |path| {
        let is_local = path != Source::TINY && Path::new(path).exists();
        Ok(if is_local { std::path::absolute(path)?.to_string_lossy().into_owned() } else { path.into() })
    })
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
        *data = files::changed(data, |source| Ok(moved(source, files::is_present)))?;
    }
    change_others(config, |path| Ok(moved(path, |path| Path::new(path).exists())))
}

/// The settings apart from where the models, the data and the rewards are found, and from the keys to those.
pub fn without_places(config: &Config) -> Result<Config> {
    let mut config = config.without_keys();
    let somewhere = |path: &str| if path.is_empty() { String::new() } else { "somewhere".to_owned() };
    data_settings(&mut config).into_iter().for_each(|data| {
        // Shares are no part of where the rows are.
        let shares = Vec::from_iter(files::with_shares(data).into_iter().map(|(share, _)| share));
        *data = if shares.iter().any(Option::is_some) { format!("{shares:?}") } else { somewhere(data) };
    });
    change_others(&mut config, |path| Ok(somewhere(path))).map(|()| config)
}

/// Each model that a run reads, by the job that it has.
pub fn models(config: &Config) -> Result<Vec<(String, String)>> {
    let mut models = Vec::from(
        [("model", &config.model), ("critic", &config.critic.model), ("teacher", &config.teacher)]
            .map(|(job, model)| (job.to_owned(), model.clone())),
    );
    for (index, term) in config.reward_terms()?.into_iter().enumerate().filter(|_| !config.algo.is_supervised()) {
        if let Judge::Model(model) = term.judge {
            models.push((format!("reward {}", index + 1), model));
        }
    }
    Ok(models.into_iter().filter(|(_, model)| !model.is_empty()).collect())
}

/// Those of the Python rewards, then of the tools, the environment and the agent, and then of the loss and the advantage.
pub fn reward_files(config: &Config) -> Result<Vec<String>> {
    let file = |term: Term| if let Judge::Python { file, .. } = term.judge { Some(file) } else { None };
    let of_episodes = config.python_items()?.into_iter().map(|(_, item)| item.file);
    Ok(config
        .reward_terms()?
        .into_iter()
        .filter_map(file)
        .chain(of_episodes)
        .chain(config.python_loss()?.into_iter().chain(config.python_advantage()?).map(|item| item.file))
        .filter(|_| !config.algo.is_supervised())
        .collect())
}

/// A key may be renewed, but what is hidden as one might be some other parameter.
pub fn warn_of_new_keys(before: &Config, now: &Config) {
    if !keys::found_in(&before.reward).eq(keys::found_in(&now.reward)) {
        warn(format!("a hidden part of `{}` has changed, and is taken to be only a key", now.reward));
    }
}

fn data_settings(config: &mut Config) -> [&mut String; 3] {
    [&mut config.data, &mut config.eval.data, &mut config.pretrain.data]
}

/// Every path but the data's, which may be several, or a glob.
pub fn change_others(config: &mut Config, change: impl Fn(&str) -> Result<String>) -> Result<()> {
    let mut terms = config.reward_terms()?;
    let Config { model, teacher, tls, critic, rewards, .. } = config;
    let of_rewards = terms.iter_mut().filter_map(|term| match &mut term.judge {
        Judge::Model(path) | Judge::Python { file: path, .. } => Some(path),
        _ => None,
    });
    // A bare name is looked up on the PATH.
    let python = Some(&mut rewards.python).filter(|python| python.contains('/'));
    let own = [model, teacher, &mut critic.model, &mut tls.certificate, &mut tls.key, &mut tls.authority];
    for path in own.into_iter().chain(of_rewards).chain(python) {
        *path = change(path)?;
    }
    config.reward = Term::join(&terms);
    config.move_learner_functions(&change)?;
    config.move_python_items(change)
}
