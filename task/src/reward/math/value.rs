//! Exact values: a ratio of two polynomials in square roots and unknowns, with rational coefficients.

use std::collections::{BTreeMap, BTreeSet};

use num_rational::BigRational;
use num_traits::{ToPrimitive, Zero};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symbol {
    /// The square root of -1, or of a prime.
    Root(i64),
    /// An unknown, or anything that is not worked out. It equals only itself.
    Call(String, Vec<Value>),
}

/// The coefficient of each product of symbols, which are sorted. None is 0.
type Polynomial = BTreeMap<Vec<Symbol>, BigRational>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    top: Polynomial,
    /// Never 0, and 1 whenever it is a number.
    bottom: Polynomial,
}

fn whole(number: i64) -> BigRational {
    BigRational::from_integer(number.into())
}

fn collect(terms: impl IntoIterator<Item = (Vec<Symbol>, BigRational)>) -> Polynomial {
    let mut sum = Polynomial::new();
    terms.into_iter().for_each(|(symbols, coefficient)| *sum.entry(symbols).or_default() += coefficient);
    sum.retain(|_, coefficient| !coefficient.is_zero());
    sum
}

fn multiply(a: &Polynomial, b: &Polynomial) -> Polynomial {
    collect(a.iter().flat_map(|a| b.iter().map(move |b| (a, b))).map(|((ours, x), (theirs, y))| {
        let (mut symbols, mut coefficient) = (ours.clone(), x * y);
        for symbol in theirs {
            match (symbol, symbols.binary_search(symbol)) {
                (Symbol::Root(square), Ok(at)) => {
                    symbols.remove(at);
                    coefficient *= whole(*square);
                }
                (_, Ok(at) | Err(at)) => symbols.insert(at, symbol.clone()),
            }
        }
        (symbols, coefficient)
    }))
}

fn constant(polynomial: &Polynomial) -> Option<BigRational> {
    polynomial.keys().all(Vec::is_empty).then(|| polynomial.values().sum())
}

impl Value {
    fn new(top: Polynomial, bottom: Polynomial) -> Self {
        let Some(divisor) = constant(&bottom) else { return Self { top, bottom } };
        let divide =
            |polynomial: Polynomial| collect(polynomial.into_iter().map(|(symbols, x)| (symbols, x / &divisor)));
        Self { top: divide(top), bottom: divide(bottom) }
    }

    fn term(symbols: Vec<Symbol>, coefficient: BigRational) -> Self {
        Self { top: collect([(symbols, coefficient)]), bottom: collect([(Vec::new(), whole(1))]) }
    }

    pub fn plus(&self, other: &Self) -> Self {
        let top = multiply(&self.top, &other.bottom).into_iter().chain(multiply(&other.top, &self.bottom));
        Self::new(collect(top), multiply(&self.bottom, &other.bottom))
    }

    pub fn times(&self, other: &Self) -> Self {
        Self::new(multiply(&self.top, &other.top), multiply(&self.bottom, &other.bottom))
    }

    pub fn inverse(&self) -> Option<Self> {
        (!self.is_zero()).then(|| Self::new(self.bottom.clone(), self.top.clone()))
    }

    pub fn is_zero(&self) -> bool {
        self.top.is_empty()
    }

    pub fn rational(&self) -> Option<BigRational> {
        constant(&self.bottom).and(constant(&self.top))
    }

    /// Of a small rational number. The roots of different primes are independent, so that
    /// no product of values that are not 0 can come to 0.
    pub fn square_root(&self) -> Option<Self> {
        let number = self.rational()?;
        let signed = i64::from((number.numer() * number.denom()).to_i32()?);
        let (mut rest, mut root) = (signed.abs(), Self::from(BigRational::from(number.denom().clone()).recip()));
        let mut factors = Vec::from_iter((signed < 0).then_some(-1));
        for factor in 2..=rest.isqrt() {
            while rest % factor == 0 {
                factors.push(factor);
                rest /= factor;
            }
        }
        factors.extend((rest > 1).then_some(rest));
        factors.into_iter().for_each(|factor| root = root.times(&Symbol::Root(factor).into()));
        Some(if signed == 0 { 0.into() } else { root })
    }

    /// What `other` must be multiplied by to equal this, if any number does it.
    pub fn factor_over(&self, other: &Self) -> Option<Self> {
        let (symbols, ours) = self.top.first_key_value()?;
        Some((ours / other.top.get(symbols)?).into())
    }

    /// How many different letters it has, apart from the constants.
    pub fn unknowns(&self) -> usize {
        let letters = self.top.keys().flatten().filter(|symbol| match symbol {
            Symbol::Call(name, arguments) => name == "_" || (arguments.is_empty() && !["π", "e"].contains(&&**name)),
            Symbol::Root(_) => false,
        });
        letters.collect::<BTreeSet<_>>().len()
    }

    /// In words of memory, roughly. An operation costs the product of its operands' sizes.
    pub fn size(&self) -> usize {
        let symbol = |symbol: &Symbol| match symbol {
            Symbol::Root(_) => 1,
            Symbol::Call(_, arguments) => 1 + arguments.iter().map(Self::size).sum::<usize>(),
        };
        let term = |(symbols, x): (&Vec<Symbol>, &BigRational)| {
            1 + (x.numer().bits() + x.denom().bits()) as usize / 32 + symbols.iter().map(symbol).sum::<usize>()
        };
        self.top.iter().chain(&self.bottom).map(term).sum()
    }
}

impl From<BigRational> for Value {
    fn from(number: BigRational) -> Self {
        Self::term(Vec::new(), number)
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        whole(number).into()
    }
}

impl From<Symbol> for Value {
    fn from(symbol: Symbol) -> Self {
        Self::term(vec![symbol], whole(1))
    }
}
