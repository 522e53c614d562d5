//! Tells when a completion has written one of the run's stop strings.

use stagger_task::Tokenizer;

/// Decoding a piece of a text may spoil its first character, or drop its first space.
const MARGIN: usize = 5;

pub struct StopStrings {
    pub texts: Vec<String>,
    pub tokenizer: Tokenizer,
}

impl StopStrings {
    /// Asked after each token, so only the end of the text need be read. A token has at least one byte.
    pub fn end(&self, tokens: &[u32]) -> bool {
        let longest = self.texts.iter().map(String::len).max().unwrap_or(0);
        let tail = self.tokenizer.show(&tokens[tokens.len().saturating_sub(longest + MARGIN)..]);
        self.texts.iter().any(|text| tail.contains(text))
    }
}
