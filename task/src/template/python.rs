//! Templates are written against Python, and a model has learned the very characters that Python gives them: the
//! spaces of `json.dumps`, the single quotes of `str`, and `1e-05`.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, Value};
use regex::Regex;

use super::BREAK;

/// Replaces the filters and the tests that Python's Jinja answers otherwise.
pub fn imitate(environment: &mut Environment) {
    environment.set_formatter(|output, _, value| Ok(output.write_str(&to_text(value))?));
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.add_filter("safe", |value: &Value| to_text(value));
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        let is_trimmed = |c: char| characters.map_or(c.is_whitespace(), |characters| characters.contains(c));
        to_text(value).trim_matches(is_trimmed).to_owned()
    });
    environment.add_filter("tojson", tojson);
    let is_collection = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
}

/// As `str`.
fn to_text(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => Notation::python().write(value, 0),
        _ => value.to_string(),
    }
}

/// As `json.dumps`, with transformers' defaults.
fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(|value| value.is_true());
    let indent = options.get::<Option<Value>>("indent")?;
    let indent = indent.map(|indent| indent.as_usize().map_or(indent.to_string(), |spaces| " ".repeat(spaces)));
    let mut separators = options.get::<Option<Vec<String>>>("separators")?.into_iter().flatten();
    let notation = Notation {
        language: Language::Json { ensure_ascii },
        after_item: separators.next().unwrap_or(if indent.is_some() { "," } else { ", " }.into()),
        after_key: separators.next().unwrap_or(": ".into()),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
    };
    options.assert_all_used()?;
    Ok(notation.write(value, 0))
}

#[derive(Clone, Copy)]
enum Language {
    Python,
    Json { ensure_ascii: bool },
}

struct Notation {
    language: Language,
    after_item: String,
    after_key: String,
    sort_keys: bool,
    indent: Option<String>,
}

impl Notation {
    fn python() -> Self {
        let (after_item, after_key) = (", ".into(), ": ".into());
        Self { language: Language::Python, after_item, after_key, sort_keys: false, indent: None }
    }

    fn write(&self, value: &Value, depth: usize) -> String {
        let items = || value.try_iter().into_iter().flatten();
        match (value.kind(), self.language) {
            (ValueKind::Seq | ValueKind::Iterable, _) => {
                format!("[{}]", self.join(items().map(|item| self.write(&item, depth + 1)).collect(), depth))
            }
            (ValueKind::Map, language) => {
                let mut keys: Vec<Value> = items().collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = match language {
                        Language::Json { ensure_ascii } => json_string(&key.to_string(), ensure_ascii),
                        Language::Python => self.write(key, depth),
                    };
                    name + &self.after_key + &self.write(&value.get_item(key).unwrap_or_default(), depth + 1)
                };
                format!("{{{}}}", self.join(keys.iter().map(entry).collect(), depth))
            }
            (ValueKind::Number, _) if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or(f64::NAN)),
            (ValueKind::String, Language::Json { ensure_ascii }) => json_string(&value.to_string(), ensure_ascii),
            (ValueKind::String, Language::Python) => python_string(&value.to_string()),
            (ValueKind::Bool, Language::Json { .. }) => value.is_true().to_string(),
            (ValueKind::None | ValueKind::Undefined, Language::Json { .. }) => "null".into(),
            _ => value.to_string(),
        }
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.after_item);
        };
        let lines: Vec<String> = items.iter().map(|item| format!("\n{}{item}", indent.repeat(depth + 1))).collect();
        format!("{}\n{}", lines.join(&self.after_item), indent.repeat(depth))
    }
}

/// Rust's `{:?}` turns to an exponent at the same sizes as Python, which gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

fn json_string(text: &str, ensure_ascii: bool) -> String {
    let escaped = |c: char| match c {
        ..='~' | BREAK => c.to_string(),
        _ => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    let json = serde_json::Value::from(text).to_string();
    if ensure_ascii { json.chars().map(escaped).collect() } else { json }
}

/// As `repr`.
fn python_string(text: &str) -> String {
    static SPECIAL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\\'\pC\pZ&&[^ ]]").expect("the pattern is valid"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |found: &regex::Captures| match found[0].chars().next().unwrap_or_default() {
        '\'' if quote == '"' => "'".into(),
        BREAK => BREAK.into(),
        c @ ('\'' | '\\' | '\n' | '\r' | '\t') => c.escape_default().to_string(),
        c @ ..='\u{ff}' => format!("\\x{:02x}", c as u32),
        c @ ..='\u{ffff}' => format!("\\u{:04x}", c as u32),
        c => format!("\\U{:08x}", c as u32),
    };
    format!("{quote}{}{quote}", SPECIAL.replace_all(text, escape))
}
