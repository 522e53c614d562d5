//! `launch learner`: one rank of a run. Rank 0 holds the run's folder, and tells the others what to train.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::{Overrides, Tls};
use stagger_common::records::CONFIG_FILE;
use stagger_coordinator::Ending;
use stagger_learner::checkpoint::Checkpoint;
use stagger_model::{Compute, Mesh, Source, runtime};

use super::World;
use crate::console::failure::{Failure, preflight, with_memory_advice};
use crate::console::signals;
use crate::job::Job;
use crate::train::learner::{Head, Learner, Servers, Tuner};
use crate::train::{self, Plan, Start, access, branch, fit, progress, resume};

pub const PORT: u16 = 50_051;

#[derive(Serialize, Deserialize)]
struct Briefing {
    release: String,
    out: PathBuf,
    checkpoint: Option<PathBuf>,
    identity: Vec<(String, u64)>,
}

pub fn run(arguments: &train::Arguments) -> Result<()> {
    let (world, plain, compute) = preflight(|| {
        let (world, given) = (World::detect()?, arguments.settings.for_training()?);
        let plain = given.resolve()?;
        ensure!(!plain.single_node, "a learner has no rollout server of its own; leave out `--single-node`");
        ensure!(
            !given.contains("learners") || plain.learners == world.size || arguments.dry_run,
            "`learners` is {}, and {} were started; start them with torchrun or srun, which sets their number",
            plain.learners,
            world.size
        );
        let plain = match &arguments.out {
            Some(out) if arguments.resume => resume::settings(out, &given)?.resolve()?,
            _ => branch::settings(&given)?.resolve()?,
        };
        let compute = world.compute(&plain)?;
        Ok((world, plain, compute))
    })?;
    crate::console::output::log_to(std::io::stderr);
    runtime::start(world.threads(&plain), plain.deterministic);
    // Joined first, the others learn at once if rank 0 refuses the run.
    let mut collective = world.join(compute.device, Duration::from_secs_f64(plain.learner.timeout_s))?;
    if world.rank > 0 {
        return follow(&world, collective, &plain.tls);
    }
    let implied =
        |given: &mut Overrides| given.insert("single_node", false).and(given.insert("learners", world.size as i64));
    // A dry run may stand in for learners on other hosts.
    let fits = |plan: &Plan| {
        if arguments.dry_run { Ok(()) } else { fit::check_learner(plan, compute.device, world.local_size) }
    };
    let Some(Start { plan: Plan { mut job, data, .. }, folder, checkpoint, wandb }) =
        train::start(arguments, implied, fits)?
    else {
        return collective.broadcast(Vec::new()).map(drop);
    };
    let (listener, access) = preflight(|| {
        let usual = (if world.is_spread() { [0, 0, 0, 0] } else { [127, 0, 0, 1] }, PORT).into();
        let access = access::access(&job.config.tls, &access::token_file(arguments.door.token_file.as_deref())?)?;
        Ok((access::listen(arguments.door.listen.unwrap_or(usual), &job.config.tls)?, access))
    })?;
    let identity =
        Source::identity(&job.source.files, job.source.fingerprint()?).map(|(part, hash)| (part.into(), hash)).into();
    let (out, saved) =
        (std::path::absolute(&folder.path)?, checkpoint.as_ref().map(|saved| std::path::absolute(&saved.folder)));
    let briefing =
        Briefing { release: env!("CARGO_PKG_VERSION").into(), out, checkpoint: saved.transpose()?, identity };
    collective.broadcast(serde_json::to_vec(&briefing)?)?;

    let interrupted = signals::stop_request()?;
    job.compute = Compute { device: compute.device, ..job.compute };
    let learner = learner(&world, &job, &briefing.out, checkpoint.as_ref(), &interrupted)?;
    let head = Head { data, servers: Servers::Remote(Box::new(|| Ok((listener, access)))) };
    let ending = progress::watch(&folder.path, &job.config, &interrupted, || {
        runtime::guard(|| learner.run(collective, Some(head)))
    });
    drop(wandb);
    train::end(ending, &folder.path, arguments.json)
}

/// `own_tls` is what this learner was itself told.
fn follow(world: &World, mut collective: Mesh, own_tls: &Tls) -> Result<()> {
    let briefing = collective.broadcast(Vec::new()).context("learner 0 did not start the run; see its output")?;
    if briefing.is_empty() {
        return Ok(());
    }
    branch::let_go();
    // A scheduler signals every rank, and each then saves its part.
    let interrupted = signals::stop_request()?;
    let briefing: Briefing = serde_json::from_slice(&briefing)?;
    let Briefing { release, out, checkpoint, identity } = &briefing;
    let job = preflight(|| {
        let own = env!("CARGO_PKG_VERSION");
        ensure!(release == own, "learner 0 runs Stagger {release}, and this is {own}; use one release for all");
        let mut config = Config::from_file(&out.join(CONFIG_FILE))
            .context("learners must share the run's folder, for its checkpoints")?;
        if *own_tls != Tls::default() {
            config.tls = own_tls.clone();
        }
        let (source, compute) = (Source::open(&config.model)?, world.compute(&config)?);
        let job = Job::new(config, source, compute)?;
        let ours = Source::identity(&job.source.files, job.source.fingerprint()?);
        if let Some(((part, _), _)) = identity.iter().zip(ours).find(|((_, theirs), (_, ours))| theirs != ours) {
            bail!(
                "this host's `{}` differs from learner 0's in its {part}; copy the same model to both",
                job.config.model
            );
        }
        Ok(job)
    })?;
    let checkpoint = checkpoint.as_deref().map(Checkpoint::open).transpose()?;
    let learner = learner(world, &job, out, checkpoint.as_ref(), &interrupted)?;
    let ending =
        runtime::guard(|| learner.run(collective, None)).map_err(|error| with_memory_advice(error, Some(out)))?;
    // Kubernetes never replaces a pod that has succeeded.
    ensure!(!world.is_in_pod || ending == Ending::Finished, Failure::resumable(out));
    Ok(())
}

fn learner<'a>(
    world: &World,
    job: &'a Job,
    out: &'a Path,
    checkpoint: Option<&'a Checkpoint>,
    interrupted: &'a Arc<AtomicBool>,
) -> Result<Learner<'a>> {
    let tuner = Tuner::Measured { sharing: world.sharing(job.compute.device, 1) };
    let threads = world.threads(&job.config);
    Ok(Learner {
        job,
        local_rank: world.local_rank,
        host: world.own_address()?,
        threads,
        tuner,
        out,
        checkpoint,
        interrupted,
    })
}
