//! The machinery behind the declarations of settings.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// One setting, as `--help`, the flags and the reference page see it.
#[derive(Clone, Debug)]
pub struct Setting {
    /// `lr`, or `section.key`.
    pub key: String,
    pub help: &'static str,
    pub default: toml::Value,
    /// Free text, such as a path, in which letter case matters.
    pub is_text: bool,
}

/// Declares structs of documented settings, each followed by its sections, with `Default` and a list of settings.
macro_rules! settings {
    ($($name:ident {
        $(#[doc = $help:literal] $field:ident: $type:ty = $default:expr),*;
        $($section:ident: $section_type:ident,)*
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
            pub fn settings() -> Vec<Setting> {
                let defaults = Self::default();
                let own = [$(Setting {
                    key: stringify!($field).into(),
                    help: $help.trim(),
                    is_text: stringify!($type) == "String",
                    default: toml::Value::try_from(&defaults.$field).expect("settings are plain values"),
                }),*];
                own.into_iter()
                    $(.chain($section_type::settings().into_iter().map(|setting| Setting {
                        key: format!("{}.{}", stringify!($section), setting.key),
                        ..setting
                    })))*
                    .collect()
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

pub(super) use {choices, settings};

/// The bound `k` on a trained token's lag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Staleness {
    Bounded(u64),
    Unbounded,
}

impl fmt::Display for Staleness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bounded(k) => k.fmt(f),
            Self::Unbounded => f.pad("inf"),
        }
    }
}

impl Serialize for Staleness {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Bounded(k) => serializer.serialize_u64(*k),
            Self::Unbounded => serializer.serialize_str("inf"),
        }
    }
}

impl<'de> Deserialize<'de> for Staleness {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Integer(k @ 0..=0xffff_ffff) => Ok(Self::Bounded(k as u64)),
            toml::Value::Float(f64::INFINITY) => Ok(Self::Unbounded),
            toml::Value::String(text) if text == "inf" => Ok(Self::Unbounded),
            _ => Err(de::Error::custom("expected a whole number from 0, or `inf`")),
        }
    }
}
