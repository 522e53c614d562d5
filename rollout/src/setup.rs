//! Loads an engine, on one device or with the other ranks of a server.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::Demand;
use stagger_model::{Compute, Decoder, Holding, Lora, ModelFiles, Ranks, Reach, Share, Source, Values, Weights};
use stagger_task::ModelFolder;

use crate::engine::runner::Team;
use crate::engine::{Engine, Limits};
use crate::server::supply::Learners;

/// What a host has settled for one engine.
pub struct Setup {
    /// With its kernels and its sizes fitted to the device.
    pub config: Config,
    /// This device, and the learner's precision.
    pub compute: Compute,
    pub team: Option<Team>,
}

/// Where an engine's weights come from.
pub enum Origin<'a> {
    Stored(&'a Source),
    /// They are zeros until they have been fetched.
    Learners(&'a Learners),
    /// From a learner in the same process.
    Lent(Box<Weights>),
}

/// What every rank needs to load its share. Rank 0 sends it to the others.
#[derive(Serialize, Deserialize)]
pub(crate) struct Briefing {
    /// As TOML.
    pub config: String,
    /// Its `config.json`.
    pub model: String,
    pub source: Option<String>,
    pub learners: Option<Learners>,
    pub reach: Reach,
    pub has_adapters: bool,
}

impl Briefing {
    pub fn load(&self, values: Values, config: &Config, compute: Compute, ranks: Option<&Ranks>) -> Result<Weights> {
        let lora = Lora::new(config.lora_rank, &config.lora).filter(|_| self.has_adapters);
        let share = ranks.map_or(Share::WHOLE, Ranks::share);
        Weights::load(values, Holding { lora, share, ..Holding::of_sampler(config, compute) })
    }

    pub fn decoder(&self, weights: Weights, config: &Config, ranks: Option<&Ranks>) -> Result<Decoder> {
        Ok(Decoder::new(weights, config.kernels)?.reaching(self.reach).among(ranks.cloned()))
    }
}

impl Setup {
    /// For a stored model, as it is.
    pub fn engine(self, source: &Source, demand: Demand, reach: Reach) -> Result<Engine> {
        self.load(&source.files, Origin::Stored(source), demand, reach, false)
    }

    /// For the versions of a run.
    pub(crate) fn engine_of_run(self, files: &ModelFiles, origin: Origin) -> Result<Engine> {
        let (demand, reach) = (self.config.demand(), Reach::of(&self.config));
        self.load(files, origin, demand, reach, true)
    }

    fn load(
        self,
        files: &ModelFiles,
        origin: Origin,
        demand: Demand,
        reach: Reach,
        has_adapters: bool,
    ) -> Result<Engine> {
        let Self { config, compute, team } = self;
        let ranks = team.as_ref().map(|team| &team.ranks);
        let model = String::from_utf8_lossy(files.required("config.json")?).into_owned();
        let mut briefing =
            Briefing { config: config.to_toml(), model, source: None, learners: None, reach, has_adapters };
        match origin {
            Origin::Stored(source) => briefing.source = Some(source.place()),
            Origin::Learners(learners) => briefing.learners = Some(learners.clone()),
            Origin::Lent(_) => {}
        }
        ranks.map(|ranks| ranks.broadcast(serde_json::to_vec(&briefing)?)).transpose()?;
        let weights = match origin {
            Origin::Stored(source) => briefing.load(Values::Stored(source), &config, compute, ranks)?,
            Origin::Learners(_) => briefing.load(Values::Zeros(&files.architecture()?), &config, compute, ranks)?,
            Origin::Lent(weights) => *weights,
        };
        let decoder = briefing.decoder(weights, &config, ranks)?;
        // No rank has a larger share than the first.
        let limits = Limits::new(&config, demand, &decoder.architecture, decoder.compute());
        ranks.map(|ranks| ranks.broadcast(serde_json::to_vec(&Engine::buffers(&decoder, &limits))?)).transpose()?;
        Ok(Engine::leading(decoder, limits, team))
    }
}
