//! The binary as users run it, with real processes and sockets.

mod commands;
mod faults;
mod harness;
mod resume;
mod sweeps;
mod training;
