//! The coordinator's tests, as one binary.

mod ledger;
mod wire;
