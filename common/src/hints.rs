//! What an unknown name may have meant. A wrong hint costs more than none, so mere likeness gives none.

use crate::config::{SETTINGS, our_name_for};

/// The names of one word that mean the same without their section. Others, such as `name` and `rows`, could mean anything.
const TELLING: &str = "aggregation baseline beta1 beta2 epochs eps estimator gamma lambda lanes minibatches patience \
    schedule shard surrogate system whiten";
/// Among shorter names, one letter makes another word.
const SHORTEST_SLIP: usize = 4;

/// The `known` names that are `given` with other separators, or else cut short in their last word, or else with one slip of the hand.
pub fn misspelled<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let is_separator = |c: char| !c.is_alphanumeric();
    let letters = |name: &str| name.replace(is_separator, "").to_lowercase();
    let given = letters(given);
    let rank = |name: &str| {
        let own = letters(name);
        let last_word = name.rsplit(is_separator).next().unwrap_or_default();
        match own.strip_prefix(&given) {
            Some("") => Some(0),
            _ if given.len() < SHORTEST_SLIP || given.chars().next() != own.chars().next() => None,
            Some(rest) if rest.len() < last_word.len() => Some(1),
            _ => (strsim::damerau_levenshtein(&given, &own) == 1).then_some(2),
        }
    };
    let ranked = Vec::from_iter(known.into_iter().filter_map(|name| Some((rank(name)?, name))));
    let best = ranked.iter().map(|(rank, _)| *rank).min();
    ranked.into_iter().filter(|(rank, _)| Some(*rank) == best).map(|(_, name)| name).collect()
}

/// The settings that a key or a flag may stand for: misspelled, as TRL or verl calls them, or in no section or the wrong one.
pub fn settings_meant_by(given: &str) -> Vec<&'static str> {
    let given = given.trim_start_matches(['-', '+']).to_lowercase().replace('-', "_");
    let keys = || SETTINGS.iter().map(|setting| setting.key.as_str());
    let theirs = our_name_for(&given);
    let near = misspelled(&given, keys());
    let has_section = given.contains('.');
    if !near.is_empty() && (has_section || theirs.is_none()) {
        return near;
    }
    let name = given.rsplit('.').next().unwrap_or_default();
    if has_section && let Some(ours) = theirs.or(keys().find(|key| *key == name)) {
        return vec![ours];
    }
    let is_telling = name.contains('_') || TELLING.split(' ').any(|word| word == name);
    let in_sections = keys().filter(|key| is_telling && key.split_once('.').is_some_and(|(_, own)| own == name));
    theirs.into_iter().chain(in_sections.filter(|key| Some(*key) != theirs)).collect()
}
