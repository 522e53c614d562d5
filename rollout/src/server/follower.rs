//! A rank of a server other than the first. It holds its share of the model, fetches that share of each version, and
//! repeats the passes of rank 0.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, bail};
use stagger_common::{Config, Snapshot, Version, pulse};
use stagger_model::{Architecture, Compute, Ranks, Source, Values};
use stagger_proto::Access;
use tch::{Device, Kind};
use tracing::warn;

use super::supply::{Supply, runtime};
use crate::engine::runner::{Call, Runner, Team};
use crate::setup::Briefing;

/// How far a rank is with the version that it was told to fetch. The ranks together are as far as the last of these.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fetch {
    Arrived,
    /// Its learners no longer keep it.
    Gone,
    Failed,
    UnderWay,
}

impl Fetch {
    fn of_all(self, ranks: &Ranks) -> Result<Self> {
        Ok([Self::Arrived, Self::Gone, Self::Failed, Self::UnderWay][usize::from(ranks.max(self as u8)?)])
    }

    /// On rank 0, whose own share has come.
    pub fn of_others(team: &mut Team) -> Result<Self> {
        team.tell(Call::Poll)?;
        Self::Arrived.of_all(&team.ranks)
    }
}

type Fetched = Result<Option<Arc<Snapshot>>>;

/// Returns only with an error. Rank 0 ends this process when it is done with it. `access` is for a run's learners.
pub fn follow(ranks: &Ranks, device: Device, access: Option<&Access>) -> Result<()> {
    let briefing: Briefing = serde_json::from_slice(&ranks.broadcast(Vec::new())?)?;
    let config = Config::from_toml(&briefing.config)?;
    let compute = Compute { device, kind: Kind::Float }.with(config.precision);
    let (source, model) = (
        briefing.source.as_deref().map(Source::open).transpose()?,
        Architecture::from_json(briefing.model.as_bytes())?,
    );
    let weights =
        briefing.load(source.as_ref().map_or(Values::Zeros(&model), Values::Stored), &config, compute, Some(ranks))?;
    drop(source);
    let decoder = briefing.decoder(weights, &config, Some(ranks))?;
    let mut runner = Runner::new(decoder, serde_json::from_slice(&ranks.broadcast(Vec::new())?)?, None);

    let runtime = runtime()?;
    let supply = |(learners, access)| Supply::start(&runtime, learners, access, &runner.decoder.weights);
    let supply = briefing.learners.as_ref().zip(access).map(supply).transpose()?;
    let (mut coming, mut fetched) = (None::<Receiver<Fetched>>, None::<Fetched>);
    loop {
        for call in serde_json::from_slice::<Vec<Call>>(&ranks.broadcast(Vec::new())?)? {
            pulse::beat();
            match call {
                Call::Pass(pass) => runner.repeat(pass)?,
                Call::Fetch(version) => {
                    let (supply, (sender, receiver)) =
                        (supply.clone().context("there is no learner")?, mpsc::channel());
                    (coming, fetched) = (Some(receiver), None);
                    runtime.spawn(async move {
                        let fetched = supply.fetch(Some(Version(version)), Version(version)).await;
                        sender.send(fetched.inspect_err(|cause| warn!("a rank cannot fetch its weights: {cause:#}")))
                    });
                }
                Call::Poll => {
                    fetched = fetched.or_else(|| coming.as_ref()?.try_recv().ok());
                    let own = match &fetched {
                        Some(Ok(Some(_))) => Fetch::Arrived,
                        Some(Ok(None)) => Fetch::Gone,
                        Some(Err(_)) => Fetch::Failed,
                        None => Fetch::UnderWay,
                    };
                    own.of_all(ranks)?;
                }
                Call::Swap => match fetched.take() {
                    Some(Ok(Some(snapshot))) => runner.swap(&snapshot)?,
                    _ => bail!("this rank has no weights to take on"),
                },
            }
        }
    }
}
