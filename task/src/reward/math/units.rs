//! Whether two answers' units can be the same. A unit may be left out, but two different ones never agree.

/// Each line is one unit: its symbol, and then its other spellings. A plural `s` is understood.
const UNITS: &str = "
    mm millimeter millimetre
    cm centimeter centimetre
    dm decimeter decimetre
    m meter metre
    km kilometer kilometre
    in inch inches
    ft foot feet
    yd yard
    mi mile
    mg milligram
    g gram gramme
    kg kilogram kilo
    oz ounce
    lb pound
    ton tonne
    ml milliliter millilitre
    l liter litre
    gal gallon
    ms millisecond
    s sec second
    min minute
    h hr hour
    day
    wk week
    month
    yr year
    deg degree
    rad radian
    c celsius
    f fahrenheit
    dollar usd
    cent
    euro eur
    % percent
    am
    pm";

fn symbol(word: &str) -> Option<&'static str> {
    let word = word.to_lowercase();
    let spelled = |word: &str| {
        UNITS.lines().find(|line| line.split_whitespace().any(|own| own == word))?.split_whitespace().next()
    };
    spelled(&word).or_else(|| spelled(word.strip_suffix('s')?))
}

pub fn is_unit(word: &str) -> bool {
    symbol(word).is_some() || ["mph", "kph", "kmph"].contains(&word)
}

/// The units that are known in a text such as `square feet per hour`, each with its power.
pub fn known_in(text: &str) -> Vec<(&'static str, u8)> {
    let (mut units, mut power) = (Vec::<(&str, u8)>::new(), 1);
    let text = text.to_lowercase().replace("kmph", "kph").replace("mph", "mi h").replace("kph", "km h");
    for word in pattern!(r"\p{L}+|%|\^\{?[23]").find_iter(&text).map(|word| word.as_str()) {
        match (word, units.last_mut()) {
            ("square" | "sq", _) => power = 2,
            ("cubic" | "cu", _) => power = 3,
            ("squared" | "^2" | "^{2", Some(last)) => last.1 = 2,
            ("cubed" | "^3" | "^{3", Some(last)) => last.1 = 3,
            // Among words, `in` is an inch only if it comes first.
            ("in", Some(_)) => break,
            // Whatever follows an unknown first word only qualifies that, as in `words a minute`.
            (_, None) if symbol(word).is_none() => break,
            _ => units.extend(symbol(word).map(|symbol| (symbol, std::mem::replace(&mut power, 1)))),
        }
    }
    units
}

/// `60 miles` may stand for `60 miles an hour`. Of words that are no known unit, one may be short for the other.
pub fn agree(ours: &str, theirs: &str) -> bool {
    let [a, b] = [ours, theirs].map(known_in);
    if !a.is_empty() && !b.is_empty() {
        return a.iter().zip(&b).all(|(a, b)| a == b);
    }
    let [a, b] = [ours, theirs].map(|text| pattern!(r"\p{L}+|[0-9]+|%").find(text).map_or("", |word| word.as_str()));
    let (a, b) = (a.to_lowercase(), b.to_lowercase());
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    let mut letters = long.chars();
    let may_be_short = long.len() > 2 && short.chars().next() == long.chars().next() && symbol(&short).is_none();
    short == long || (may_be_short && short.chars().all(|letter| letters.any(|own| own == letter)))
}

/// Whether it is known, and no money.
pub fn is_measure(unit: &str) -> bool {
    known_in(unit).first().is_some_and(|(symbol, _)| !["dollar", "cent", "euro", "lb"].contains(symbol))
}

/// By its sign or its name. A bare `$` is LaTeX's.
pub fn currency(text: &str) -> Option<&str> {
    Some(match pattern!(r"\\\$|[€£¥]|\b(?:dollar|cent|euro)s?\b").find(text)?.as_str().trim_end_matches('s') {
        "dollar" => r"\$",
        "euro" => "€",
        other => other,
    })
}
