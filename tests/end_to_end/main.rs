//! The binary as users run it, with real processes and sockets.

mod agents;
mod algorithms;
mod branches;
mod cluster;
mod commands;
mod evaluation;
mod families;
mod faults;
mod harness;
mod hub;
mod inputs;
mod kernels;
mod migrate;
mod mixes;
mod own_losses;
mod plans;
mod python;
mod resume;
mod reward_files;
mod reward_services;
mod rewards;
mod shards;
mod studies;
mod sweeps;
mod tools;
mod training;
