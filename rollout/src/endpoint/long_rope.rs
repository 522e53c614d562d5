//! Under LongRoPE, an answer that outgrows the short context goes on as in transformers: all of it is computed again, with the
//! long factors.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::sampler::{Pending, Reply, Request, Sampler};
use crate::sampling::Finish;

/// For requests of one sample, to an engine that chooses the factors by a prompt's own length.
pub struct Switching {
    pub engine: Arc<dyn Sampler>,
    pub short_context: usize,
}

impl Sampler for Switching {
    fn sample(&self, request: Request) -> Pending {
        // The last token that is drawn is never fed, so it may lie beyond.
        let room = (self.short_context + 1).saturating_sub(request.prompt.len());
        if room == 0 || request.sampling.max_tokens <= room {
            return self.engine.sample(request);
        }
        let (engine, (mut replies, pending)) = (self.engine.clone(), oneshot::channel());
        tokio::spawn(async move {
            let reply = tokio::select! {
                reply = in_two_parts(&*engine, request, room) => reply,
                () = replies.closed() => None,
            };
            let _ = reply.map(|reply| replies.send(vec![reply]));
        });
        pending
    }
}

async fn in_two_parts(engine: &dyn Sampler, mut request: Request, room: usize) -> Option<Reply> {
    let mut short = request.clone();
    short.sampling.max_tokens = room;
    let first = engine.sample(short).await.ok()?.pop()?;
    if first.finish == Finish::Stop {
        return Some(first);
    }
    request.prompt.extend(first.ids());
    request.sampling.drawn_before = first.ids();
    request.sampling.max_tokens -= room;
    if let Some(grammar) = &mut request.sampling.grammar {
        for id in first.ids() {
            grammar.accepts(id);
        }
    }
    request.seed = request.seed.named("long");
    let rest = engine.sample(request).await.ok()?.pop()?;
    Some(Reply { tokens: [first.tokens, rest.tokens].concat(), cached: first.cached, ..rest })
}
