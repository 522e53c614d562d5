//! Inequalities in one unknown, as the intervals that they stand for.

/// The unknown and the interval of a text such as `x > 2`, `2 < x` or `1 \le x < 3`.
pub fn interval(text: &str) -> Option<(&str, String)> {
    let relation = pattern!(r"<|>|\\le\b|\\ge\b");
    let mut sides: Vec<&str> = relation.split(text).map(str::trim).collect();
    let mut signs: Vec<&str> = relation.find_iter(text).map(|sign| sign.as_str()).collect();
    let is_greater = |sign: &&str| [">", r"\ge"].contains(sign);
    if signs.iter().all(is_greater) {
        sides.reverse();
        signs.reverse();
    } else if signs.iter().any(is_greater) {
        return None;
    }
    let is_unknown = |side: &str| pattern!(r"^\p{Latin}$").is_match(side);
    let [open, close] = [["(", "["], [")", "]"]].map(|ends| move |sign: &str| ends[usize::from(sign.len() > 1)]);
    Some(match (&sides[..], &signs[..]) {
        (&[low, x, high], &[a, b]) if is_unknown(x) => (x, format!("{}{low},{high}{}", open(a), close(b))),
        (&[x, high], &[sign]) if is_unknown(x) => (x, format!("(-∞,{high}{}", close(sign))),
        (&[low, x], &[sign]) if is_unknown(x) => (x, format!("{}{low},∞)", open(sign))),
        _ => return None,
    })
}
