//! The value of an argument that was written with no quotes. Only its schema tells the text `42` from the number.

use serde_json::Value;

/// A schema may refer to itself, so only this many of its parts are visited.
const MAX_STEPS: usize = 1000;

/// The argument `name` of a tool with these `parameters`.
pub(super) fn typed(written: &str, name: &str, parameters: &Value) -> Value {
    let json = match written.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let text = Value::from(written);
    let Some(parsed) = serde_json::from_str::<Value>(json).ok().filter(|value| !value.is_string()) else { return text };
    let whole = referred(parameters, parameters).unwrap_or(parameters);
    let schema = whole["properties"].get(name).unwrap_or(&whole["additionalProperties"]);
    let fits = |value: &Value| fits(value, schema, parameters, &mut (0..MAX_STEPS));
    // Where both would do, `1.10` or a long id is text, which as a number would lose digits.
    let is_respelled = parsed.is_number() && serde_json::to_string(&parsed).is_ok_and(|number| number != json);
    if fits(&text) && (!fits(&parsed) || is_respelled) { text } else { parsed }
}

fn referred<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// By its type and its listed values alone.
fn fits(value: &Value, schema: &Value, root: &Value, steps: &mut std::ops::Range<usize>) -> bool {
    if steps.next().is_none() {
        return false;
    }
    if value.is_null() && schema["nullable"] == true {
        return true;
    }
    let mut fits = |part: &Value| fits(value, part, root, steps);
    let has_type = match &schema["type"] {
        Value::Array(names) => names.iter().any(|name| is_of_type(value, name)),
        name => is_of_type(value, name),
    };
    has_type
        && schema["enum"].as_array().is_none_or(|listed| listed.contains(value))
        && schema.get("const").is_none_or(|only| only == value)
        && referred(schema, root).is_none_or(&mut fits)
        && schema["allOf"].as_array().is_none_or(|parts| parts.iter().all(&mut fits))
        && ["anyOf", "oneOf"].iter().all(|key| schema[key].as_array().is_none_or(|parts| parts.iter().any(&mut fits)))
}

/// Hand-written schemas often have Python's names.
fn is_of_type(value: &Value, name: &Value) -> bool {
    match name.as_str().unwrap_or_default().to_lowercase().as_str() {
        "string" | "str" => value.is_string(),
        "integer" | "int" => value.is_i64() || value.is_u64(),
        "number" | "float" => value.is_number(),
        "boolean" | "bool" => value.is_boolean(),
        "array" | "list" => value.is_array(),
        "object" | "dict" => value.is_object(),
        "null" => value.is_null(),
        _ => true,
    }
}
