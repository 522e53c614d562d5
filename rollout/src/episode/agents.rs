//! Episodes that the user's own program plays, each with its own key to the chat endpoint.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, ensure};
use stagger_task::Chat;
use stagger_task::programs::{Player, Setback};

use super::play::Episode;
use super::record::Limit;
use crate::endpoint::{self, Answered, Ask, Backend, Refusal};

pub struct Agents {
    base_url: String,
    keys: Arc<Keys>,
    /// Of a taskset's episodes that are over. The package keeps a client for each key that it has ever seen.
    spare_keys: Mutex<Vec<String>>,
}

struct Keys {
    chat: Arc<Chat>,
    model: String,
    episodes: Mutex<HashMap<String, Arc<Episode>>>,
}

/// Withdraws a key when it is dropped.
struct Admission<'a>(&'a Keys, String);

impl Agents {
    /// Serves on the current runtime.
    pub fn listen(chat: Arc<Chat>, model: String) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let base_url = format!("http://{}/v1", listener.local_addr()?);
        let keys = Arc::new(Keys { chat, model, episodes: Mutex::default() });
        endpoint::spawn(listener, keys.clone())?;
        Ok(Self { base_url, keys, spare_keys: Mutex::default() })
    }

    pub async fn play(&self, episode: &Arc<Episode>, player: &mut Player, row: &str) -> Result<()> {
        let spare_keys = || self.spare_keys.lock().expect("nothing panics under this lock");
        let new_key = format!("sk-{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        let admission = Admission(&self.keys, spare_keys().pop().unwrap_or(new_key));
        self.keys.episodes().insert(admission.1.clone(), episode.clone());
        let returned = player.play(row, &self.base_url, &admission.1).await;
        let is_over = returned.as_ref().err().is_none_or(|raised| !raised.is::<Setback>());
        let spare_key = (episode.stage.config.env.taskset.is_some() && is_over).then(|| admission.1.clone());
        drop(admission);
        spare_keys().extend(spare_key);
        let mut record = episode.record.lock().await;
        match returned {
            // It was refused a turn at a limit, and did not catch that. Each client has its own words for it.
            Err(raised) if record.has_turns() && record.was_refused && !raised.is::<Setback>() => {}
            returned => record.score(returned?),
        }
        record.counts.is_forfeit = record.was_refused && record.counts.own_reward.is_none();
        ensure!(record.has_turns(), "it returned without asking the model anything");
        ensure!(!record.overlapped, "it made two requests at once, whose order no run could repeat");
        Ok(())
    }
}

impl Keys {
    fn episodes(&self) -> MutexGuard<'_, HashMap<String, Arc<Episode>>> {
        self.episodes.lock().expect("nothing panics under this lock")
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.0.episodes().remove(&self.1);
    }
}

impl Backend for Keys {
    type Caller = Arc<Episode>;

    /// The agent may have acted on what it read, so that must be trained on.
    const FINISHES_STREAMS: bool = true;

    fn chat(&self) -> &Chat {
        &self.chat
    }

    fn model(&self) -> &str {
        &self.model
    }

    fn caller(&self, key: &str) -> Option<Self::Caller> {
        self.episodes().get(key).cloned()
    }

    /// A client that knew it would give up by itself, and the episode would be lost, where it should rank last.
    fn longest(&self) -> Option<usize> {
        None
    }

    async fn answer(&self, episode: Arc<Episode>, mut ask: Ask) -> Result<Answered, Refusal> {
        let overlaps = episode.stage.config.deterministic && episode.record.try_lock().is_err();
        let is_other = ask.temperature.is_some_and(|asked| asked != episode.sampling.temperature);
        let is_overridden = is_other || ask.nucleus.is_some() || ask.seed.is_some();
        // In a deterministic run, the agent sees nothing of a turn that is not yet recorded.
        let (held, mut chunks) = tokio::sync::mpsc::unbounded_channel();
        let listener = ask
            .reading
            .listener
            .as_mut()
            .filter(|_| episode.stage.config.deterministic)
            .map(|own| std::mem::replace(own, held));
        let answered = episode.turn(ask).await;
        let mut record = episode.record.lock().await;
        record.counts.overridden_requests += u32::from(is_overridden);
        record.overlapped |= overlaps;
        drop(record);
        if let Some(listener) = listener {
            let _ = std::iter::from_fn(|| chunks.try_recv().ok()).try_for_each(|chunk| listener.send(chunk));
        }
        answered.map_err(|error| {
            if error.is::<Limit>() { Refusal::too_long(error) } else { Refusal::invalid(format!("{error:#}")) }
        })
    }
}
