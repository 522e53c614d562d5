//! `launch serve`: a model behind the endpoint that agents talk to in training.

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use stagger_common::Config;
use stagger_common::config::{Demand, Overrides};
use stagger_rollout::Serving;

use crate::console::failure::{Failure, preflight};
use crate::console::settings::Settings;
use crate::console::{output, signals};
use crate::job::Job;
use crate::sampling;
use crate::train::access;

/// The cache holds a sequence this long, if the model does, however little memory it is given.
const LONG_SEQUENCE: usize = 8192;
/// The lanes of a GPU are sized for this many requests at once.
const REQUESTS: usize = 128;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to take requests; port 0 is any free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    listen: String,
    /// Holds the API key, and is made if it is missing [default: ~/.config/stagger/token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(Arguments { listen, token_file, settings }: &Arguments) -> Result<()> {
    let (job, token_file, key, listener) = preflight(|| {
        let token_file = access::token_file(token_file.as_deref())?;
        // No data is read here, so the short answers of the built-in task must not set this.
        let mut usual = Overrides::default();
        usual.insert("max_new_tokens", Config::default().max_new_tokens as i64)?;
        let (key, job) = (access::token(&token_file)?, Job::to_sample(&usual.then(&settings.overrides()?))?);
        ensure!(job.config.tls.key.is_empty(), "`launch serve` has no TLS; put a proxy before it");
        ensure!(job.config.programs().is_empty(), "a client brings its own tools; try yours with `launch eval`");
        let listener =
            TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}; give another `--listen`"))?;
        Ok((job, token_file, key, listener))
    })?;
    job.start_runtime();
    let (model, address) = (&job.source.architecture, listener.local_addr()?);
    let longest = model.context.min(LONG_SEQUENCE.max(job.config.max_new_tokens));
    let mut engine = sampling::engine(
        &job,
        Demand { longest_sample: longest, episodes: None, ..sampling::demand(&job, REQUESTS, 1) },
    )?;
    let interrupted = signals::interruption()?;
    let _runtime = Serving::new(&job.config, job.tokenizer, model, &engine, &key).start(listener)?;
    if !address.ip().is_loopback() {
        say!("warning: the key and the conversations cross the network in the clear");
    }
    say!("serving {}; the API key is in {}", output::printable(&job.config.model), token_file.display());
    output::line(format!("http://{address}/v1"))?;
    while !interrupted.load(Ordering::Relaxed) {
        sampling::advised(|| engine.step(signals::PULSE))?;
    }
    Err(Failure::Interrupted("the model is no longer served".into()).into())
}
