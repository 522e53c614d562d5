//! A table gives each tool and each call the fields of all the others, as nulls, which a template would show to the model.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serde_json::value::RawValue;

/// Whether what lies under these fields' names is a tool or a call.
pub(super) fn holds_tools(path: &[&str]) -> bool {
    path.first() == Some(&"tools") || path.contains(&"tool_calls")
}

/// Takes those nulls out of JSON rows that were a table. Elsewhere a null is a value, as in `"default": null`.
pub(super) fn drop_from(rows: &mut [(usize, String)]) {
    let may_have = |row: &str| row.contains("\"tools\"") || row.contains("\"tool_calls\"");
    if !rows.iter().any(|(_, row)| may_have(row) && row.contains("null")) {
        return;
    }
    let mut shapes = BTreeMap::<String, Shape>::new();
    for (name, _, value) in rows.iter().flat_map(|(_, row)| lists(row)) {
        shapes.entry(name).or_default().add(&value);
    }
    shapes.retain(|_, shape| shape.is_even() && shape.has_gap(false));
    for (_, row) in rows {
        let mut changes = Vec::new();
        for (name, written, mut value) in lists(row).filter(|(name, ..)| shapes.contains_key(name)) {
            if drop_nulls(&mut value, &[&name]) {
                changes.push((written.to_owned(), value.to_string()));
            }
        }
        for (written, clean) in changes {
            *row = row.replace(&written, &clean);
        }
    }
}

/// The columns that hold a list, each with its text and its value. A broken row is left for its reader to name.
fn lists(row: &str) -> impl Iterator<Item = (String, &str, Value)> {
    let columns: BTreeMap<String, &RawValue> = serde_json::from_str(row).unwrap_or_default();
    let lists = columns.into_iter().filter(|(_, json)| json.get().starts_with('['));
    lists.filter_map(|(name, json)| Some((name, json.get(), serde_json::from_str(json.get()).ok()?)))
}

/// Whether there were any.
fn drop_nulls(value: &mut Value, path: &[&str]) -> bool {
    let mut had_any = false;
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| had_any |= drop_nulls(item, path)),
        Value::Object(fields) => fields.retain(|name, field| {
            let is_padding = field.is_null() && holds_tools(path);
            had_any |= is_padding || drop_nulls(field, &[path, &[name]].concat());
            !is_padding
        }),
        _ => {}
    }
    had_any
}

/// All that stands at one place of a column, over all the rows. The items of a list share a place.
#[derive(Default)]
struct Shape {
    has_null: bool,
    has_value: bool,
    /// The names that each object here has.
    layouts: BTreeSet<BTreeSet<String>>,
    fields: BTreeMap<String, Shape>,
}

impl Shape {
    fn add(&mut self, value: &Value) {
        self.has_null |= value.is_null();
        self.has_value |= !value.is_null();
        match value {
            Value::Array(items) => items.iter().filter(|item| !item.is_null()).for_each(|item| self.add(item)),
            Value::Object(fields) => {
                self.layouts.insert(fields.keys().cloned().collect());
                fields.iter().for_each(|(name, field)| self.fields.entry(name.clone()).or_default().add(field));
            }
            _ => {}
        }
    }

    /// Whether all the objects at each place have the same fields, as in a table.
    fn is_even(&self) -> bool {
        self.layouts.len() <= 1 && self.fields.values().all(Self::is_even)
    }

    /// Whether a null stands where another row has a value, or for a whole parameter, which no schema allows.
    fn has_gap(&self, are_parameters: bool) -> bool {
        self.fields.iter().any(|(name, field)| {
            (field.has_null && (field.has_value || are_parameters)) || field.has_gap(name == "properties")
        })
    }
}
