//! Replaces clap's tips for an unknown flag, command or value, which go by likeness alone.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command};
use stagger_common::hints::{misspelled, settings_meant_by};

/// What other programs call a command or a flag of ours that is no setting.
const OTHER_NAMES: [(&str, &str); 5] = [
    ("train", "`launch` trains when it is given no command"),
    ("evaluate", "did you mean `eval`?"),
    ("--output", "did you mean `--out`?"),
    ("--output-dir", "did you mean `--out`?"),
    ("--resume-from-checkpoint", "did you mean `--resume`?"),
];
/// A flag that more commands take says nothing about which one was meant.
const MOST_OWNERS: usize = 3;

pub fn corrected(mut error: clap::Error, launch: &Command) -> clap::Error {
    let text = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let named = std::env::args_os().nth(1).and_then(|first| launch.find_subcommand(first));
    let tips = match (error.kind(), error.get(ContextKind::ValidValue)) {
        (ErrorKind::UnknownArgument, _) => tips(&text(ContextKind::InvalidArg), named.unwrap_or(launch), launch),
        (ErrorKind::InvalidSubcommand, _) => tips(&text(ContextKind::InvalidSubcommand), launch, launch),
        (ErrorKind::InvalidValue, Some(ContextValue::Strings(valid))) => {
            Vec::from_iter(question(misspelled(&text(ContextKind::InvalidValue), valid.iter().map(String::as_str))))
        }
        _ => return error,
    };
    use ContextKind::{Suggested, SuggestedArg, SuggestedSubcommand, SuggestedValue};
    for kind in [Suggested, SuggestedArg, SuggestedSubcommand, SuggestedValue] {
        error.remove(kind);
    }
    if !tips.is_empty() {
        error.insert(Suggested, ContextValue::StyledStrs(tips.into_iter().map(Into::into).collect()));
    }
    error
}

/// For a word that `command` does not take: a flag, a command, or a `key=value` on its own.
fn tips(word: &str, command: &Command, launch: &Command) -> Vec<String> {
    let name = word.split('=').next().unwrap_or_default();
    let has_flag = |command: &Command, flag: &str| flags(command).any(|own| Some(own) == flag.strip_prefix("--"));
    if let Some((_, tip)) = OTHER_NAMES.iter().find(|(other, _)| *other == name.replace('_', "-"))
        && has_flag(command, "--out")
    {
        return vec![(*tip).into()];
    }
    if !word.starts_with('-') && !word.contains('=') {
        return Vec::from_iter(question(misspelled(name, commands(command).map(Command::get_name))));
    }
    let as_typed = |key: &str| match format!("--{}", key.trim_end_matches(".function").replace('_', "-")) {
        flag if has_flag(command, &flag) => flag,
        _ => format!("--set {key}=VALUE"),
    };
    let settings = if has_flag(command, "--set") { settings_meant_by(name) } else { Vec::new() };
    let mut meant = Vec::from_iter(misspelled(name, flags(command)).into_iter().map(|flag| format!("--{flag}")));
    if meant.is_empty() {
        meant.extend(settings.into_iter().map(as_typed));
    }
    let owners = commands(launch).filter(|other| has_flag(other, name));
    let owners = Vec::from_iter(owners.map(|other| format!("`launch {}`", other.get_name())));
    let elsewhere = (1..=MOST_OWNERS).contains(&owners.len());
    let elsewhere = elsewhere.then(|| format!("`{name}` is a flag only of {}", owners.join(" and ")));
    question(meant).into_iter().chain(elsewhere).collect()
}

fn commands(launch: &Command) -> impl Iterator<Item = &Command> {
    launch.get_subcommands().filter(|command| !command.is_hide_set())
}

/// Without those that only Stagger's own processes give.
fn flags(command: &Command) -> impl Iterator<Item = &str> {
    command.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(Arg::get_long).chain(["help"])
}

fn question(meant: Vec<impl AsRef<str>>) -> Option<String> {
    let quoted = Vec::from_iter(meant.iter().map(|name| format!("`{}`", name.as_ref())));
    (!quoted.is_empty()).then(|| format!("did you mean {}?", quoted.join(" or ")))
}
