//! `launch serve`: a model behind the endpoint that agents talk to in training.

use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use stagger_common::Config;
use stagger_common::activity::Activity;
use stagger_common::config::{Demand, Overrides};
use stagger_model::Reach;
use stagger_rollout::Serving;

use crate::console::failure::{Failure, preflight};
use crate::console::settings::Settings;
use crate::console::{output, signals};
use crate::http::Socket;
use crate::job::Job;
use crate::sampling;
use crate::train::access;

/// The cache holds a sequence this long, if the model does, however little memory it is given.
const LONG_SEQUENCE: usize = 8192;
/// The lanes of a GPU are sized for this many requests at once.
const REQUESTS: usize = 128;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to take requests; port 0 is any free one, and beyond loopback it needs `tls.certificate` and `tls.key`
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    listen: String,
    /// Holds the API key, and is made if it is missing [default: ~/.config/stagger/token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(Arguments { listen, token_file, settings }: &Arguments) -> Result<()> {
    let loading = Activity::general("loading the model");
    let (job, token_file, key, socket) = preflight(|| {
        let token_file = access::token_file(token_file.as_deref())?;
        // No data is read here, so the short answers of the built-in task must not set this.
        let mut usual = Overrides::default();
        usual.insert("max_new_tokens", Config::default().max_new_tokens as i64)?;
        let (key, job) = (access::token(&token_file)?, Job::to_sample(&usual.then(&settings.overrides()?))?);
        ensure!(job.config.programs().is_empty(), "a client brings its own tools; try yours with `launch eval`");
        let address = listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        let address =
            address.with_context(|| format!("cannot listen on {listen}; give `--listen` a host and a port"))?;
        let socket = Socket::bind(address, &job.config.tls, "--listen")?;
        Ok((job, token_file, key, socket))
    })?;
    job.start_runtime();
    let (model, url) = (&job.source.architecture, format!("{}://{}/v1", socket.scheme(), socket.address));
    let longest = model.context.min(LONG_SEQUENCE.max(job.config.max_new_tokens));
    let demand = Demand { longest_sample: longest, episodes: None, ..sampling::demand(&job, REQUESTS, 1) };
    let mut engine = sampling::engine_reaching(&job, demand, Reach::Known)?;
    let interrupted = signals::interruption()?;
    let _runtime = socket.serve(Serving::new(&job.config, job.tokenizer, model, &engine, &key).into_router(), 2)?;
    drop(loading);
    say!("serving {}; the API key is in {}", output::printable(&job.config.model), token_file.display());
    output::line(url)?;
    while !interrupted.load(Ordering::Relaxed) {
        if let Err(cause) = sampling::advised(|| engine.step(signals::PULSE)) {
            say!("warning: the requests under way have failed: {cause:#}");
            sampling::advised(|| engine.start_afresh()).context("the device no longer works")?;
        }
    }
    Err(Failure::Interrupted("the model is no longer served".into()).into())
}
