//! The machinery behind the declarations of settings.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// What a declaration may say of a setting, after its default. Said of a section, it holds for all of its settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Within {
        least: f64,
        most: f64,
    },
    Positive,
    /// It decides where or how fast a run goes, and not what it computes. So it may change on a resume.
    OnResume,
    /// A rollout server's host may set it. All else comes from the learner.
    OnHost,
    /// A checkpoint's tensors mean something only under its value, so a branch must keep that.
    FixedInBranch,
    /// It changes how the model, the rows or the rewards are read. A sweep reads those once for all runs that agree in these.
    Reads,
    /// Its flag adds up when it is repeated.
    Repeats,
}

pub(super) fn within(least: impl Into<f64>, most: impl Into<f64>) -> Rule {
    Rule::Within { least: least.into(), most: most.into() }
}

/// One setting, as `--help`, the flags and the reference page see it.
#[derive(Clone, Debug)]
pub struct Setting {
    /// `lr`, or `section.key`.
    pub key: String,
    pub help: &'static str,
    pub default: toml::Value,
    /// Free text, such as a path, in which letter case matters.
    pub is_text: bool,
    pub rules: Vec<Rule>,
}

impl Setting {
    pub fn has(&self, rule: Rule) -> bool {
        self.rules.contains(&rule)
    }

    /// The text for several values of a setting that [repeats](Rule::Repeats).
    pub fn joined(&self, values: &[String]) -> String {
        // A stop string may hold anything, and so has no joint.
        if self.key == "stop" { serde_json::json!(values).to_string() } else { values.join(super::JOINT) }
    }
}

/// Declares structs of documented settings, each followed by its sections, with `Default` and a list of settings.
macro_rules! settings {
    ($($name:ident {
        $(#[doc = $help:literal] $field:ident: $type:ty = $default:expr $(=> [$($rule:expr),*])?),*;
        $($section:ident: $section_type:ident $(=> [$($section_rule:expr),*])?,)*
    })*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(#[doc = $help] pub $field: $type,)*
            $(pub $section: $section_type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* $($section: Default::default(),)* }
            }
        }

        impl $name {
            /// Every setting, with those of its sections, in the order declared.
            fn declared() -> Vec<Setting> {
                let defaults = Self::default();
                let own = [$(Setting {
                    key: stringify!($field).into(),
                    help: $help.trim(),
                    // Any text may be empty, and no number or choice may.
                    is_text: toml::Value::from("").try_into::<$type>().is_ok(),
                    default: toml::Value::try_from(&defaults.$field).expect("settings are plain values"),
                    rules: vec![$($($rule),*)?],
                }),*];
                own.into_iter()
                    $(.chain($section_type::declared().into_iter().map(|setting| Setting {
                        key: format!("{}.{}", stringify!($section), setting.key),
                        rules: [setting.rules, vec![$($($section_rule),*)?]].concat(),
                        ..setting
                    })))*
                    .collect()
            }
        }
    )*};
}

/// Has each of these types written as text, through its `FromStr` and `Display`.
macro_rules! written_as_text {
    ($($name:ident),*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

/// Declares enums whose variants are written in kebab case.
macro_rules! choices {
    ($($name:ident { $($variant:ident),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name {
            $($variant),*
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}

pub(super) use {choices, settings, written_as_text};

/// The bound `k` on a trained token's lag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Staleness {
    Bounded(u64),
    /// The run chooses each step's own.
    Auto,
    Unbounded,
}

impl fmt::Display for Staleness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bounded(k) => k.fmt(f),
            Self::Auto => f.pad("auto"),
            Self::Unbounded => f.pad("inf"),
        }
    }
}

impl Serialize for Staleness {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Bounded(k) => serializer.serialize_u64(*k),
            Self::Auto | Self::Unbounded => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for Staleness {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Integer(k @ 0..=0xffff_ffff) => Ok(Self::Bounded(k as u64)),
            toml::Value::Float(f64::INFINITY) => Ok(Self::Unbounded),
            toml::Value::String(text) if text == "inf" => Ok(Self::Unbounded),
            toml::Value::String(text) if text == "auto" => Ok(Self::Auto),
            _ => Err(de::Error::custom("expected a whole number from 0, `auto` or `inf`")),
        }
    }
}
