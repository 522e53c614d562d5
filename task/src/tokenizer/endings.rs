//! The tokens with which a chat template ends the assistant's turn. A base model's configs do not list them.

use serde_json::{Value, json};

use super::Tokenizer;
use crate::Variables;

const ANSWER: &str = "the_answer";

impl Tokenizer {
    pub(super) fn ends_of_turn(&self) -> Vec<u32> {
        let user = json!({"role": "user", "content": "?"});
        let answer = json!({"role": "assistant", "content": ANSWER});
        let call = json!({"id": "call00000", "type": "function", "function": {"name": ANSWER, "arguments": {}}});
        let calling = json!({"role": "assistant", "content": ANSWER, "tool_calls": [call]});
        let answered = [user.clone(), answer.clone()];
        let mut at_end = self.ids_after_answer(&answered, false);
        // If the template opens the next turn unasked, its last token ends nothing.
        if at_end == self.ids_after_answer(&answered, true) {
            at_end.clear();
        }
        let midway = self.ids_after_answer(&[user.clone(), answer, user.clone()], true);
        let after_call = self.ids_after_answer(&[user, calling], false);

        // The last token, as in TRL. But Phi-3's ends only the whole text, and another comes first to end the turn.
        let last = at_end.last();
        let first = midway.first().filter(|id| last.is_none_or(|last| at_end.contains(id) && !midway.contains(last)));
        let of_call =
            after_call.last().filter(|id| last.is_some_and(|last| self.is_special(*last)) && self.is_special(**id));
        [last, first, of_call].into_iter().flatten().copied().filter(|id| self.is_added(*id)).collect()
    }

    /// Those that are not white space. There are none if the template refuses the messages.
    fn ids_after_answer(&self, messages: &[Value], generation_prompt: bool) -> Vec<u32> {
        let text = self.render(messages, &Variables::new(), generation_prompt).map(|rendered| rendered.text);
        let ids = text.ok().and_then(|text| self.encode_rendered(text.rsplit_once(ANSWER)?.1).ok());
        ids.into_iter().flatten().filter(|id| !self.show(&[*id]).trim().is_empty()).collect()
    }
}
