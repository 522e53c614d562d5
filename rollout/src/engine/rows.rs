//! Who holds the KV cache's rows, apart from running sequences: prompts, and episodes that wait for their next turn.

use std::collections::{HashMap, VecDeque};
use std::sync::Weak;

use super::pool::RowPool;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PromptId(u64);

struct Prompt {
    tokens: Vec<u32>,
    rows: Vec<u32>,
    users: usize,
    /// Another turn with the same prompt may use these rows.
    is_open: bool,
}

/// What an episode had computed when its last turn ended.
pub struct Kept {
    pub key: Weak<()>,
    pub prompt: PromptId,
    /// The tokens after the prompt, and a row for each.
    pub tokens: Vec<u32>,
    pub rows: Vec<u32>,
}

pub struct Rows {
    pub pool: RowPool,
    prompts: HashMap<PromptId, Prompt>,
    prompts_made: u64,
    /// From the longest wait to the shortest.
    kept: VecDeque<Kept>,
}

impl Rows {
    pub fn new(pool: RowPool) -> Self {
        Self { pool, prompts: HashMap::new(), prompts_made: 0, kept: VecDeque::new() }
    }

    pub fn of_prompt(&self, id: PromptId) -> &[u32] {
        &self.prompts[&id].rows
    }

    /// Its rows have yet to be computed.
    pub fn new_prompt(&mut self, tokens: &[u32], is_open: bool) -> PromptId {
        self.prompts_made += 1;
        let prompt = Prompt { tokens: tokens.to_vec(), rows: self.pool.take_prompt(tokens.len()), users: 1, is_open };
        self.prompts.insert(PromptId(self.prompts_made), prompt);
        PromptId(self.prompts_made)
    }

    pub fn open_prompt(&self, tokens: &[u32]) -> Option<PromptId> {
        self.prompts.iter().find(|(_, prompt)| prompt.is_open && prompt.tokens == tokens).map(|(id, _)| *id)
    }

    pub fn share_prompt(&mut self, id: PromptId) -> PromptId {
        self.prompts.get_mut(&id).expect("a prompt lives while it has users").users += 1;
        id
    }

    pub fn release_prompt(&mut self, id: PromptId) {
        let prompt = self.prompts.get_mut(&id).expect("a prompt lives while it has users");
        prompt.users -= 1;
        if prompt.users == 0 {
            self.pool.give_back(&prompt.rows);
            self.prompts.remove(&id);
        }
    }

    /// After a change of weights. A later episode must not rest on rows that are older than its lag says.
    pub fn close_prompts(&mut self) {
        self.prompts.values_mut().for_each(|prompt| prompt.is_open = false);
    }

    pub fn keep(&mut self, kept: Kept) {
        self.kept.push_back(kept);
    }

    /// Cuts what is kept under `key` down to what still leads `tokens`, which follow `prompt`, and shows the rest.
    pub fn trim_kept(&mut self, key: &Weak<()>, prompt: &[u32], tokens: &[u32]) -> Option<&Kept> {
        let at = self.kept.iter().position(|kept| kept.key.ptr_eq(key))?;
        let kept = &self.kept[at];
        let same = kept.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        if self.prompts[&kept.prompt].tokens != prompt || (same < kept.tokens.len() && !self.pool.can_rewind()) {
            self.drop_kept(at);
            return None;
        }
        let kept = &mut self.kept[at];
        kept.tokens.truncate(same);
        self.pool.give_back(&kept.rows.split_off(same));
        Some(kept)
    }

    pub fn take_kept(&mut self, key: &Weak<()>) -> Option<Kept> {
        self.kept.remove(self.kept.iter().position(|kept| kept.key.ptr_eq(key))?)
    }

    /// Frees the rows of one waiting episode other than `spared`, if there is one. It takes the one that began to wait
    /// last, since the others will be back sooner.
    pub fn evict(&mut self, spared: &Weak<()>) -> bool {
        self.kept.iter().rposition(|kept| !kept.key.ptr_eq(spared)).map(|at| self.drop_kept(at)).is_some()
    }

    pub fn forget_ended_episodes(&mut self) {
        while let Some(at) = self.kept.iter().position(|kept| kept.key.strong_count() == 0) {
            self.drop_kept(at);
        }
    }

    fn drop_kept(&mut self, at: usize) {
        let kept = self.kept.remove(at).expect("it was just found");
        self.pool.give_back(&kept.rows);
        self.release_prompt(kept.prompt);
    }

    #[cfg(test)]
    pub fn held(&self) -> Vec<u32> {
        let kept = self.kept.iter().flat_map(|kept| &kept.rows);
        self.prompts.values().flat_map(|prompt| &prompt.rows).chain(kept).copied().collect()
    }
}
