//! The flags for settings, which are made from their declarations. Most commands take them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};
use stagger_common::config::{Overrides, Rule, SETTINGS, Setting};

/// `--config`, `--set`, and a flag for each top-level setting.
#[derive(Clone, Default)]
pub struct Settings {
    file: Option<PathBuf>,
    /// `key=value`, in the order given.
    assignments: Vec<String>,
}

impl Settings {
    /// For a command that does not train.
    pub fn overrides(&self) -> Result<Overrides> {
        ensure!(
            !self.assignments.iter().any(|assignment| assignment.starts_with("from=")),
            "`--from` starts a training run; to use a checkpoint here, give `--model` what `launch export` makes of it"
        );
        self.for_training()
    }

    pub fn for_training(&self) -> Result<Overrides> {
        let file = self.file.as_deref().map(Overrides::from_file).transpose()?;
        let mut flags = Overrides::default();
        for assignment in &self.assignments {
            let parts = assignment.split_once('=');
            let (key, value) = parts.with_context(|| format!("`--set {assignment}` has no value; write key=value"))?;
            flags.set(key, value)?;
        }
        ensure!(!(flags.contains("steps") && flags.contains("passes")), "give `--steps` or `--passes`, not both");
        Ok(file.unwrap_or_default().then(&flags))
    }
}

fn flags() -> impl Iterator<Item = Setting> {
    // `--loss` and `--advantage` set their sections' functions.
    let shortened = |setting: Setting| Setting { key: setting.key.replace(".function", ""), ..setting };
    SETTINGS.iter().cloned().map(shortened).filter(|setting| !setting.key.contains('.'))
}

impl Args for Settings {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |Setting { key, help, default, .. }| {
            let flag = Arg::new(&key).long(key.replace('_', "-")).action(ArgAction::Append);
            match default {
                toml::Value::Boolean(_) => flag.help(help).num_args(0).default_missing_value("true"),
                _ if key == "stop" => flag.help(help).value_name("TEXT").allow_hyphen_values(true),
                _ if key == "staleness" => {
                    flag.help(format!("{help} [auto]")).value_name("K").allow_negative_numbers(true)
                }
                toml::Value::String(text) if text.is_empty() => flag.help(help).value_name("NAME"),
                toml::Value::String(text) => flag.help(format!("{help} [{text}]")).value_name("NAME"),
                number => flag.help(format!("{help} [{number}]")).value_name("N").allow_negative_numbers(true),
            }
        };
        let file = Arg::new("config").long("config").value_name("FILE").value_parser(clap::value_parser!(PathBuf));
        let set = Arg::new("set").long("set").value_name("KEY=VALUE").action(ArgAction::Append);
        let general = [
            file.help("A TOML file of settings, over which flags win"),
            set.help("Any setting, such as learner.epochs=2"),
        ];
        command.args(general.into_iter().chain(flags().map(flag)).map(|arg| arg.help_heading("Settings")))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for setting in flags() {
            let places = Vec::from_iter(matches.indices_of(&setting.key).into_iter().flatten());
            let mut values = Vec::from_iter(matches.get_many::<String>(&setting.key).into_iter().flatten().cloned());
            if setting.has(Rule::Repeats) {
                values = vec![setting.joined(&values)];
            }
            given.extend(places.into_iter().zip(values.iter().map(|value| format!("{}={value}", setting.key))));
        }
        let assignments = matches.get_many::<String>("set").into_iter().flatten().cloned();
        given.extend(matches.indices_of("set").into_iter().flatten().zip(assignments));
        given.sort();
        Ok(Self {
            file: matches.get_one("config").cloned(),
            assignments: given.into_iter().map(|(_, text)| text).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|settings| *self = settings)
    }
}
