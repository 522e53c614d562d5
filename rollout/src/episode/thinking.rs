//! A turn with tools as TRL gives it to rewards, with its thinking apart from its content.

use serde_json::Value;

/// Moves the block of thinking with which a `message` opens to its `reasoning_content`. One that never ends is all of it.
pub fn set_apart(message: &mut Value, starts_in_thought: bool) {
    let text = message["content"].as_str().unwrap_or_default().to_owned();
    let Some(opened) = text.trim_start().strip_prefix("<think>").or(starts_in_thought.then_some(&text)) else { return };
    let (thought, said) = opened.split_once("</think>").unwrap_or((opened, ""));
    message["content"] = said.trim_start().into();
    if !thought.trim().is_empty() {
        message["reasoning_content"] = thought.trim().into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn thinking_is_set_apart_as_trl_does() {
        for (text, starts_in_thought, expected) in [
            ("<think>\nhm\n</think>\n\n4", false, json!({"content": "4", "reasoning_content": "hm"})),
            ("hm\n</think>\n\n4", true, json!({"content": "4", "reasoning_content": "hm"})),
            ("cut sho", true, json!({"content": "", "reasoning_content": "cut sho"})),
            ("<think>\n\n</think>\n\n4", false, json!({"content": "4"})),
            (" 4", false, json!({"content": " 4"})),
        ] {
            let mut message = json!({"content": text});
            set_apart(&mut message, starts_in_thought);
            assert_eq!(message, expected);
        }
    }
}
