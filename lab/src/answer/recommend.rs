//! Which k to use, from the verdicts and the speeds. It ranks by speed only where the intervals separate.

use stagger_common::config::Staleness;

use super::{Recommendation, SYNCHRONOUS, Setting, Verdict};
use crate::statistics::Estimate;

/// A larger k must be this much faster to be worth its lag.
const WORTHWHILE: f64 = 1.05;

/// Whether it is faster beyond doubt, and by enough to matter.
pub(super) fn is_faster(own: Estimate, other: Estimate) -> bool {
    own.low.zip(other.high).is_some_and(|(low, high)| low > high) && own.mean >= WORTHWHILE * other.mean
}

/// Whether the intervals leave room for that.
fn may_be_faster(own: Estimate, other: Estimate) -> bool {
    own.high.zip(other.low).is_none_or(|(high, low)| high >= WORTHWHILE * low)
}

/// Of the values of k that hold and are surely faster than 0, the smallest than which no other is surely faster.
pub(super) fn recommend(own: &[Setting], synchronous_speed: Option<Estimate>) -> Recommendation {
    let answer = |staleness, reason| Recommendation { settings: own[0].settings.clone(), staleness, reason };
    if let Some(reason) = own.iter().find_map(Setting::nothing_learned) {
        return answer(None, reason);
    }
    let Some(synchronous) = synchronous_speed.filter(|_| own.iter().all(|setting| setting.verdict.is_some())) else {
        return answer(None, "There is no synchronous run to compare with; add 0 to the values of `staleness`.".into());
    };
    let open = || own.iter().filter(|setting| setting.may_hold()).filter_map(|setting| Some((setting, setting.speed?)));
    let proven =
        || open().filter(|(setting, speed)| setting.verdict == Some(Verdict::Holds) && is_faster(*speed, synchronous));
    let chosen = proven().find(|(_, speed)| !proven().any(|(_, other)| is_faster(other, *speed)));
    let (k, to_beat) = chosen.map_or((SYNCHRONOUS, synchronous), |(setting, speed)| (setting.staleness, speed));
    let rivals = open().filter(|(setting, speed)| setting.staleness > k && may_be_faster(*speed, to_beat));
    let doubt = |(rival, speed): (&Setting, Estimate)| match is_faster(speed, to_beat) {
        true => doubt_of_reward(rival, speed.mean / synchronous.mean),
        false => format!(
            "The runs cannot tell whether k = {} is faster than k = {k}: {speed:.0} tokens/s against {to_beat:.0}.",
            rival.staleness
        ),
    };
    let doubts = Vec::from_iter(rivals.map(doubt));
    let (staleness, first) = match chosen {
        Some((setting, speed)) => {
            let (ratio, tolerance) = (speed.mean / synchronous.mean, setting.tolerance.unwrap_or_default());
            let facts = format!("{ratio:.2} times the synchronous speed, and gives up at most {tolerance:.3}");
            let unreached = setting.lag_max.filter(|lag| Staleness::Bounded(*lag) < k);
            let limit = unreached.map(|lag| format!(" No lag above {lag} came up, so none was tested."));
            (Some(k), format!("Use k = {k}. It runs at {facts} of held-out reward.{}", limit.unwrap_or_default()))
        }
        None if doubts.is_empty() => (Some(k), "Use k = 0. No k that may hold can be 5% faster.".into()),
        None => (None, "This sweep cannot tell which k to use; more seeds or longer runs would narrow it.".into()),
    };
    let worse = |has_failed: bool, what: &str| {
        let worse = own.iter().filter(|own| own.verdict == Some(Verdict::Worse) && own.has_failed == has_failed);
        let bounds = Vec::from_iter(worse.map(|setting| setting.staleness.to_string()));
        (!bounds.is_empty()).then(|| format!("{what} at k = {}.", bounds.join(", ")))
    };
    let last = worse(false, "It learns less").into_iter().chain(worse(true, "A run failed"));
    answer(staleness, Vec::from_iter([first].into_iter().chain(doubts).chain(last)).join(" "))
}

fn doubt_of_reward(setting: &Setting, speed_up: f64) -> String {
    let settle = match setting.more_seeds {
        Some(1) => "about 1 more seed would".into(),
        Some(count) => format!("about {count} more seeds would"),
        None => "it lies so near the tolerance that a hundred seeds might not".into(),
    };
    let k = setting.staleness;
    format!("The seeds cannot tell whether k = {k} holds, at {speed_up:.2} times the synchronous speed; {settle}.")
}
