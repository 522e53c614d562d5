//! A turn's thinking apart from what it says, as TRL gives it to rewards and as vLLM to clients.

use stagger_task::before_possible;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parted<'a> {
    pub thought: &'a str,
    pub said: &'a str,
}

impl<'a> Parted<'a> {
    /// The thought is the block with which the `text` opens. One that never ends is all of it.
    pub fn of(text: &'a str, starts_in_thought: bool) -> Self {
        let Some(opened) = text.trim_start().strip_prefix(OPEN).or(starts_in_thought.then_some(text)) else {
            return Self { thought: "", said: text };
        };
        let (thought, said) = opened.split_once(CLOSE).unwrap_or((opened, ""));
        Self { thought: thought.trim(), said: said.trim_start() }
    }

    /// As much of each as is certain, whatever follows an unfinished `text`.
    pub fn so_far(text: &'a str, starts_in_thought: bool) -> Self {
        if OPEN.starts_with(text.trim_start()) {
            return Self::default();
        }
        let is_open = (starts_in_thought || text.trim_start().starts_with(OPEN)) && !text.contains(CLOSE);
        Self::of(if is_open { &text[..before_possible(text, CLOSE)] } else { text }, starts_in_thought)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinking_is_set_apart_as_trl_does_and_a_stream_never_takes_anything_back() {
        for (text, starts_in_thought, thought, said) in [
            ("<think>\nhm <b>\n</think>\n\n4", false, "hm <b>", "4"),
            ("hm\n</think>\n\n4", true, "hm", "4"),
            ("cut sho", true, "cut sho", ""),
            ("<think>\n\n</think>\n\n4", false, "", "4"),
            (" 4 <think>", false, "", " 4 <think>"),
        ] {
            assert_eq!(Parted::of(text, starts_in_thought), Parted { thought, said });
            for early in (0..=text.len()).map(|end| Parted::so_far(&text[..end], starts_in_thought)) {
                assert!(thought.starts_with(early.thought) && said.starts_with(early.said), "{early:?} of {text:?}");
            }
        }
    }
}
