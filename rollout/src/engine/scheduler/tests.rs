use std::collections::BTreeSet;

use stagger_common::random::Seed;

use super::*;
use crate::sampler::CacheKey;
use crate::sampling::Sampling;

fn limits(lanes: usize, cache_rows: usize, longest_sample: usize) -> Limits {
    Limits { lanes, cache_rows, longest_sample, episodes: None, alone: false, graphs: false }
}

/// The scheduler reads nothing of a request's sampling, so its length serves as the `id` here.
fn request(id: usize, prompt: Vec<u32>, samples: usize) -> Request {
    Request::new(prompt, samples, Sampling { max_tokens: id, ..Sampling::default() }, Seed::new(0))
}

/// For a model with full attention alone, a window, or a recurrent state.
fn pool(limits: &Limits, stream: Seed) -> (RowCount, RowPool) {
    let (of_prompt, of_sequence) = [(0, 0), (3, 7), (1, 1)][stream.named("shape").bits(0) as usize % 3];
    let shape = stagger_model::CacheShape { of_prompt, of_sequence, ..Default::default() };
    let recent = shape.recent_rows(limits.cache_rows, limits.lanes, limits.longest_sample);
    let size = RowCount { rows: limits.cache_rows, recent };
    (size, RowPool::new(size, shape))
}

#[test]
fn no_row_has_two_owners_or_is_lost_and_every_request_ends_in_any_cache_that_holds_one_sequence() {
    let mut pauses = 0;
    for stream in (0..300).map(Seed::new) {
        let below = |index: usize, limit: u64| (stream.bits(index as u64) % limit) as usize;
        let length = |id: usize, index: usize| 1 + below(1000 + 10 * id + index, 30);
        let (lanes, cache_rows) = (4 + below(0, 20), 10 + 29 + below(1, 200));
        let limits = limits(lanes, cache_rows, 30);
        let (size, pool) = pool(&limits, stream);
        let mut scheduler = Scheduler::new(&limits, pool);
        let submit = |id: usize| {
            let (group, replies) = Group::new(request(id, vec![0; 1 + below(10 + id, 10)], 1 + below(20 + id, 4)));
            scheduler.submit(group);
            replies
        };
        let mut pending = Vec::from_iter((0..8).map(submit));
        for _ in 0..10_000 {
            let mut places = scheduler.start().sequences;
            if places.is_empty() {
                places = scheduler.grow().unwrap();
            } else {
                places.retain(|place| scheduler.sequence(*place).ids.is_empty());
            }
            let mut held = scheduler.rows.held();
            for Group { sequences, .. } in &scheduler.groups {
                let running = sequences.iter().filter(|sequence| sequence.is_running());
                held.extend(running.flat_map(|sequence| sequence.table_and_rows().1));
            }
            assert_eq!(BTreeSet::from_iter(&held).len(), held.len());
            assert_eq!(held.len() + scheduler.rows.pool.free().rows, cache_rows);
            for place in places {
                let id = scheduler.groups[place.group].request.sampling.max_tokens;
                let sequence = scheduler.sequence(place);
                assert_eq!(sequence.table_and_rows().1.len(), sequence.ids.len());
                sequence.ids.push(0);
                if sequence.ids.len() == length(id, place.index) {
                    scheduler.end(place, Finish::Stop);
                }
            }
            scheduler.reply_to_ended();
            if scheduler.is_idle() {
                break;
            }
        }
        let ended = pending.iter_mut().filter_map(|replies| replies.try_recv().ok()).count();
        assert_eq!((ended, scheduler.rows.pool.free(), scheduler.free_lanes()), (8, size, lanes));
        pauses += scheduler.pauses;
    }
    assert!(pauses > 300);
}

#[test]
fn episodes_lose_no_row_and_compute_a_token_twice_only_if_the_cache_is_short() {
    for (stream, is_roomy) in (0..200).map(|seed| (Seed::new(seed), seed % 2 == 0)) {
        let below = |index: usize, limit: u64| (stream.bits(index as u64) % limit) as usize;
        let cache_rows = if is_roomy { 1000 } else { 5 + 4 * 12 + below(1, 60) };
        let limits = limits(1 + below(0, 4), cache_rows, 0);
        let (size, pool) = pool(&Limits { lanes: if is_roomy { 16 } else { limits.lanes }, ..limits.clone() }, stream);
        let mut scheduler = Scheduler::new(&limits, pool);
        // Each episode has its key, its tokens after the prompt, its turns, and the listener of a turn under way.
        let mut episodes: Vec<_> = (0..8).map(|_| (Some(CacheKey::default()), Vec::new(), 0, None)).collect();
        let (mut computed, mut observed) = (0, 0);
        for round in 0..10_000 {
            for (index, (key, history, turns, listener)) in episodes.iter_mut().enumerate() {
                key.take_if(|_| *turns == 4 && listener.is_none());
                let Some(key) = key.as_ref().filter(|_| listener.is_none() && below(round * 8 + index, 5) == 0) else {
                    continue;
                };
                let count = 1 + below(round + index, 6);
                history.extend(vec![index as u32; count]);
                // The first turn's last token is left to a decode step. A later turn also computes the stop before it.
                observed += count - usize::from(*turns == 0);
                let turn = Request { history: history.clone(), cache: key.watch(), ..request(index, vec![9; 5], 1) };
                let (group, receiver) = Group::new(turn);
                scheduler.submit(group);
                (*turns, *listener) = (*turns + 1, Some(receiver));
            }
            scheduler.sweep();
            let starting = scheduler.start();
            computed += starting.tokens - 5 * starting.groups.len();
            let places = if starting.sequences.is_empty() && !scheduler.is_idle() {
                scheduler.grow().unwrap()
            } else {
                Vec::new()
            };
            let mut held = scheduler.rows.held();
            let running =
                scheduler.groups.iter().flat_map(|group| &group.sequences).filter(|sequence| sequence.is_running());
            held.extend(running.flat_map(|sequence| sequence.table_and_rows().1));
            assert_eq!(
                (BTreeSet::from_iter(&held).len(), held.len()),
                (held.len(), cache_rows - scheduler.rows.pool.free().rows)
            );
            for place in places {
                let Request { sampling, history, .. } = scheduler.groups[place.group].request.clone();
                let index = sampling.max_tokens;
                let ids = &mut scheduler.sequence(place).ids;
                ids.push(100);
                if ids.len() - history.len() == 1 + index % 6 {
                    (episodes[index].1, episodes[index].3) = (ids.clone(), None);
                    // Half end by themselves, and half when their listener is found gone.
                    (index % 2 == 0).then(|| scheduler.end(place, Finish::Stop));
                }
            }
            scheduler.reply_to_ended();
            if episodes.iter().all(|(key, ..)| key.is_none()) {
                break;
            }
        }
        scheduler.sweep();
        assert!(scheduler.is_idle() && scheduler.rows.pool.free() == size);
        assert!(if is_roomy { computed == observed } else { computed >= observed }, "{computed} for {observed}");
    }
}
