//! What the binary says about itself: grouped help with examples, the list of settings, and shell completions.

use anyhow::Result;
use clap::{Arg, Command};
use stagger_common::config::SETTINGS;

/// The flags under each heading. Any other setting goes under the last.
const GROUPS: [(&str, &str); 5] = [
    ("What to train", "model from data reward teacher algo recipe loss advantage lora_rank"),
    ("Episodes", "tools env agent max_turns"),
    ("Where", "rollouts learners single_node device threads precision kernels listen token_file"),
    ("Staleness", "staleness max_staleness late tis tis_cap deterministic"),
    ("How", ""),
];
const TRAINING: &str = "Examples:
  launch --rollouts 4 --learners 2       Train the built-in model, with no download
  launch --single-node --model HuggingFaceTB/SmolLM2-135M-Instruct --data prompts.jsonl
  launch --out runs/first --resume       Go on from the newest checkpoint

Defaults adapt to the model and the data: --dry-run shows them. `launch settings` lists all that --set takes.";
const SUPERVISED: &str = "model from data lora_rank base_precision learners device threads precision kernels lr steps passes prompts_per_step seed \
    checkpoint_every wandb";

/// Each command's example, and the settings that its help shows. With none named, it takes all of training's.
const COMMANDS: [(&str, &str, &str); 18] = [
    ("sweep", "--grid staleness=0,1,4 --seeds 1,2,3 --out runs/k", ""),
    ("study", "reward-hacking --out runs/hacking", ""),
    ("plan", "--model HuggingFaceTB/SmolLM2-135M-Instruct --rollouts 2 --learners 2", ""),
    ("learner", "--listen 0.0.0.0:50051 --rollouts 8 --out runs/first", ""),
    ("slurm", "--rollouts 12 --learners 4 --gpus-per-node 8 --out runs/big --submit", ""),
    ("kubernetes", "--rollouts 4 --learners 2 --image registry.example/stagger --out /shared/runs/big", ""),
    ("sft", "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out runs/sft", SUPERVISED),
    (
        "dpo",
        "--model runs/sft/model --data pairs.jsonl --beta 0.1 --out runs/dpo",
        "model data beta lora_rank base_precision learners device threads precision kernels lr steps passes prompts_per_step seed \
         checkpoint_every wandb",
    ),
    ("reward-model", "--model runs/sft/model --data pairs.jsonl --out runs/rm", SUPERVISED),
    (
        "eval",
        "--model runs/first/model --base tiny --off-task reversal",
        "model data reward tools env agent max_turns device gpus_per_rollout threads precision base_precision kernels max_new_tokens stop temperature seed",
    ),
    ("score", "--data answers.jsonl --reward math --json", "data reward model device"),
    (
        "generate",
        "--model runs/first/model --data prompts.jsonl --temperature 0",
        "model data device gpus_per_rollout threads precision base_precision kernels max_new_tokens stop temperature seed",
    ),
    (
        "serve",
        "--model runs/first/model --listen 127.0.0.1:8000",
        "model device gpus_per_rollout threads precision base_precision kernels max_new_tokens temperature",
    ),
    ("rollout", "--connect node1:50051 --set tls.authority=learner.pem", "model device threads"),
    ("doctor", "--learners 4", "learners device model precision kernels deterministic"),
    ("export", "runs/first --step best --out models/best", "-"),
    ("compare", "tiny runs/first/model", "-"),
    ("completions", "bash > ~/.local/share/bash-completion/completions/launch", "-"),
];

/// Groups the flags, and gives each command its example.
pub fn arranged(launch: Command) -> Command {
    let has = |list: &str, flag: &Arg| list.split(' ').any(|id| flag.get_id() == id);
    let is_setting = |flag: &Arg| flag.get_help_heading().is_some() && !has("config set", flag);
    let grouped = |flag: Arg| match GROUPS.iter().find(|(_, ids)| has(ids, &flag)) {
        Some((heading, _)) => flag.help_heading(heading),
        None if is_setting(&flag) => flag.help_heading(GROUPS[GROUPS.len() - 1].0),
        None => flag,
    };
    COMMANDS.into_iter().fold(launch.mut_args(grouped).after_help(TRAINING), |all, (name, example, shown)| {
        let more = if shown.is_empty() { "\n\nIt takes the training flags of `launch --help` too." } else { "" };
        let trim = |flag: Arg| if is_setting(&flag) && !has(shown, &flag) { flag.hide(true) } else { flag };
        all.mut_subcommand(name, |own| {
            own.mut_args(trim).after_help(format!("Example:\n  launch {name} {example}{more}"))
        })
    })
}

/// The text of docs/settings.md.
pub fn settings() -> String {
    let mut page = "# Settings\n\nUse this page to look up a setting and its default. It is the output of:\n\n    launch settings\n\nGive a setting as `--set KEY=VALUE`, or in a `--config` file. Those with no\n\
        section are flags too. [Some defaults](training.md#defaults) adapt to the model, the data and the algorithm.\n\n\
        | Key | Default | Meaning |\n|---|---|---|".to_owned();
    page.extend(
        SETTINGS.iter().map(|setting| format!("\n| `{}` | `{}` | {} |", setting.key, setting.default, setting.help)),
    );
    page
}

pub fn completions(shell: clap_complete::Shell, mut launch: Command) -> Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut launch, "launch", &mut script);
    Ok(String::from_utf8(script)?)
}
