//! Reads a formula into an exact value, within a fixed amount of work.

use std::cell::Cell;

use num_rational::BigRational;
use num_traits::{Signed, ToPrimitive};

use super::value::{Symbol, Value};

const MAX_DEPTH: usize = 40;
const FUNCTIONS: &str = "sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp";
const LETTERS: &str = "alpha beta gamma delta epsilon theta lambda mu nu rho sigma tau phi psi omega";

/// The work that is left for one verdict. Once it runs out, the answer counts as wrong.
pub struct Fuel(Cell<usize>);

impl Default for Fuel {
    fn default() -> Self {
        Self(Cell::new(50_000))
    }
}

impl Fuel {
    pub fn burn(&self, work: usize) -> Option<()> {
        self.0.replace(self.0.get().saturating_sub(work)).checked_sub(work).map(drop)
    }
}

pub struct Parsed {
    pub value: Value,
    /// It leaves plain numbers to be added or multiplied, as a copy of the question would.
    pub is_unfinished: bool,
}

pub fn parse(text: &str, fuel: &Fuel) -> Option<Parsed> {
    let mut parser = Parser { rest: text, fuel, depth: 0, is_unfinished: false };
    let value = parser.sum()?;
    parser.rest.trim().is_empty().then_some(Parsed { value, is_unfinished: parser.is_unfinished })
}

struct Parser<'a> {
    rest: &'a str,
    fuel: &'a Fuel,
    depth: usize,
    is_unfinished: bool,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self, pattern: &regex::Regex) -> Option<regex::Captures<'a>> {
        let found = pattern.captures(self.rest.trim_start())?;
        self.rest = &self.rest.trim_start()[found[0].len()..];
        Some(found)
    }

    fn combine(&self, a: &Value, b: &Value, operation: fn(&Value, &Value) -> Value) -> Option<Value> {
        self.fuel.burn(a.size() * b.size()).map(|()| operation(a, b))
    }

    fn sum(&mut self) -> Option<Value> {
        let mut total: Option<Value> = None;
        loop {
            let sign = if self.eat("-") { -1 } else { 1 };
            if sign == 1 && !self.eat("+") && total.is_some() {
                return total;
            }
            let own_sign = if total.is_some() { self.own_sign() } else { 1 };
            let term = self.product()?.times(&(sign * own_sign).into());
            total = Some(match total {
                Some(total) => {
                    self.is_unfinished |= total.rational().is_some() && term.rational().is_some();
                    self.combine(&total, &term, Value::plus)?
                }
                None => term,
            });
        }
    }

    /// That of an operand, as in `x + -3`. With a space after it, `+- 3` stands for plus or minus.
    fn own_sign(&mut self) -> i64 {
        let is_plus_or_minus = self.rest.starts_with("- ");
        if !is_plus_or_minus && self.eat("-") { -1 } else { 1 }
    }

    fn signed_power(&mut self) -> Option<Value> {
        let sign = self.own_sign();
        Some(self.power()?.times(&sign.into()))
    }

    fn product(&mut self) -> Option<Value> {
        let mut total = self.power()?;
        loop {
            let factor = if self.eat("/") {
                self.signed_power()?.inverse()?
            } else if self.eat("*") || pattern!(r"^\s*[\p{L}(\\{]").is_match(self.rest) {
                let is_scale = self.rest.trim_start().starts_with("10^");
                let factor = self.signed_power()?;
                self.is_unfinished |= !is_scale && total.rational().is_some() && factor.rational().is_some();
                factor
            } else {
                return Some(total);
            };
            total = self.combine(&total, &factor, Value::times)?;
        }
    }

    fn power(&mut self) -> Option<Value> {
        let mut base = self.atom()?;
        if self.eat("_") {
            base = Symbol::Call("_".into(), vec![base, self.atom()?]).into();
        }
        if self.eat("!") {
            self.is_unfinished = true;
            base = self.factorial(&base)?;
        }
        if !self.eat("^") {
            return Some(base);
        }
        let sign = if self.eat("-") { -1 } else { 1 };
        let exponent = self.atom()?.times(&sign.into());
        self.raise(base, exponent)
    }

    /// Whole powers and square roots are worked out. Any other power stands for itself.
    fn raise(&self, base: Value, exponent: Value) -> Option<Value> {
        self.fuel.burn(200)?;
        let small = |exponent: BigRational| exponent.numer().to_i8().zip(exponent.denom().to_i8());
        let worked_out = exponent.rational().and_then(small).and_then(|(count, degree)| match degree {
            1 => Some((base.clone(), count)),
            2 => Some((base.square_root()?, count)),
            _ => Some((exact_root(&base.rational()?, degree.try_into().ok()?)?.into(), count)),
        });
        let Some((factor, count)) = worked_out else {
            return Some(Symbol::Call("^".into(), vec![base, exponent]).into());
        };
        let factor = if count < 0 { factor.inverse()? } else { factor };
        (0..count.unsigned_abs()).try_fold(Value::from(1), |total, _| self.combine(&total, &factor, Value::times))
    }

    /// What follows a function's name: any base, as in `\log_2`, any power, as in `\sin^2`, and its argument.
    fn call(&mut self, name: &str) -> Option<Value> {
        let base = if self.eat("_") { Some(self.argument()?) } else { None };
        // `\sin^{-1}` is the inverse function, and no power.
        let power = if self.eat("^") {
            self.argument().filter(|power| power.rational().is_some_and(|n| n.is_positive()))?
        } else {
            1.into()
        };
        let argument = if self.rest.trim_start().starts_with('(') { self.atom() } else { self.power() }?;
        let value = match name {
            "exp" => self.raise(Symbol::Call("e".into(), Vec::new()).into(), argument)?,
            _ => Symbol::Call(name.into(), base.into_iter().chain([argument]).collect()).into(),
        };
        self.raise(value, power)
    }

    fn factorial(&self, of: &Value) -> Option<Value> {
        let count = of.rational().filter(BigRational::is_integer)?.to_u8()?;
        (1..=i64::from(count)).try_fold(Value::from(1), |total, next| self.combine(&total, &next.into(), Value::times))
    }

    /// A command's argument, which without braces is a single digit.
    fn argument(&mut self) -> Option<Value> {
        self.take(pattern!("^[0-9]")).map_or_else(|| self.atom(), |digit| Some(decimal(&digit[0])?.into()))
    }

    fn atom(&mut self) -> Option<Value> {
        self.depth += 1;
        let value = if self.depth > MAX_DEPTH { None } else { self.bare_atom() };
        self.depth -= 1;
        value
    }

    fn bare_atom(&mut self) -> Option<Value> {
        if let Some(mixed) = self.take(pattern!(
            r"^([0-9]+)(?: +([0-9]+)/([0-9]+)| *\\frac *(?:\{([0-9]+)\}|([0-9]))(?:\{([0-9]+)\}|([0-9])))"
        )) {
            let mut parts = mixed.iter().skip(1).flatten().map(|digits| decimal(digits.as_str()).map(Value::from));
            return Some(parts.next()??.plus(&parts.next()??.times(&parts.next()??.inverse()?)));
        } else if let Some(parts) =
            self.take(pattern!(r"^([0-9]*\.([0-9]*))\\(?:overline|bar) *(?:\{([0-9]+)\}|([0-9]))"))
        {
            let period = parts.get(3).or(parts.get(4))?.as_str();
            let repeating =
                decimal(period)? / decimal(&format!("{}{}", "9".repeat(period.len()), "0".repeat(parts[2].len())))?;
            return Some((decimal(&format!("0{}", &parts[1]))? + repeating).into());
        } else if let Some(number) = self.take(pattern!(r"^([0-9]*\.[0-9]+|[0-9]+)(?:[eE]([-+]?[0-9]+))?")) {
            let scale = number.get(2).map_or(Some(0), |digits| digits.as_str().parse::<i8>().ok())?;
            return Some((decimal(&number[1])? * decimal("10")?.pow(scale.into())).into());
        }
        for (open, close) in [("(", ")"), ("{", "}"), ("\\{", "\\}")] {
            if self.eat(open) {
                return self.sum().filter(|_| self.eat(close));
            }
        }
        if self.eat("\\frac") {
            let (top, bottom) = (self.argument()?, self.argument()?);
            return self.combine(&top, &bottom.inverse()?, Value::times);
        } else if self.eat("\\binom") {
            self.is_unfinished = true;
            let (all, chosen) = (self.argument()?, self.argument()?);
            let rest = all.plus(&chosen.times(&(-1).into()));
            let orders = self.combine(&self.factorial(&chosen)?, &self.factorial(&rest)?, Value::times)?;
            return self.combine(&self.factorial(&all)?, &orders.inverse()?, Value::times);
        } else if self.eat("\\sqrt") || self.eat("sqrt") {
            let degree = if self.eat("[") { self.sum().filter(|_| self.eat("]"))? } else { 2.into() };
            let radicand = self.atom()?;
            return self.raise(radicand, degree.inverse()?);
        } else if let Some(command) = self.take(pattern!(r"^\\([a-zA-Z]+)")) {
            let is_among = |names: &str| names.split(' ').any(|name| name == &command[1]);
            if is_among(LETTERS) {
                return Some(Symbol::Call(command[1].into(), Vec::new()).into());
            }
            return is_among(FUNCTIONS).then(|| self.call(&command[1]))?;
        }
        // The letters of a word are no product, or its anagrams would equal it.
        let is_word = pattern!(r"^\s*\p{Latin}{3}").is_match(self.rest);
        let letter = self.take(pattern!(r"^[\p{L}∞]")).filter(|_| !is_word)?;
        Some(if &letter[0] == "i" { Symbol::Root(-1) } else { Symbol::Call(letter[0].into(), Vec::new()) }.into())
    }
}

/// Of a number that is a whole power, as 8/27 is a cube.
fn exact_root(number: &BigRational, degree: u8) -> Option<BigRational> {
    let is_real = degree % 2 == 1 || !number.is_negative();
    let root = is_real
        .then(|| BigRational::new(number.numer().nth_root(degree.into()), number.denom().nth_root(degree.into())))?;
    (root.pow(degree.into()) == *number).then_some(root)
}

fn decimal(digits: &str) -> Option<BigRational> {
    let places = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    format!("{}/1{}", digits.replace('.', ""), "0".repeat(places)).parse().ok()
}
