//! Every setting, declared once with its help, its type, its default and its [rules](Rule). Each top-level setting is also
//! a flag.

mod declare;
mod derived;
mod foreign;
pub mod keys;
mod layers;
mod python;
mod reward;
mod sources;
mod texts;
mod validate;

use std::sync::LazyLock;

use declare::Rule::{FixedInBranch, OnHost, OnResume, Positive, Reads, Repeats};
pub use declare::{Rule, Setting, Staleness};
use declare::{choices, settings, within, written_as_text};
pub use derived::Demand;
pub use foreign::our_name_for;
pub use layers::Overrides;
pub use python::{Environments, Python, PythonItem, Tool, Tools, VERIFIERS};
pub use reward::{Judge, Reward, Term};
pub use sources::{ADDITION, CALCULATOR, DataSource, REPEATED_ADDITION, Sources};
pub use texts::{JsonObject, StopStrings};

/// The version of `config.toml`, and of the run or the sweep around it.
pub const FORMAT: u32 = 2;
/// In the order declared.
pub static SETTINGS: LazyLock<Vec<Setting>> = LazyLock::new(Config::declared);
/// Stands between several rewards, tools or sources.
const JOINT: &str = " + ";

const MANY: u32 = 1_000_000;
const INF: f64 = f64::INFINITY;

written_as_text!(Environments, Python, Reward, Sources, StopStrings, JsonObject, Tools);

fn parsed<T: std::str::FromStr<Err = anyhow::Error>>(default: &str) -> T {
    default.parse().expect("a default is valid")
}

settings! {
    Config {
        /// The built-in `tiny`, a folder, or a Hugging Face id as owner/name or owner/name@revision
        model: String = "tiny".into() => [OnHost, Reads],
        /// Branch from another run's checkpoint and settings, as RUN, RUN:STEP or RUN:best
        from: String = String::new(),
        /// The built-in `addition`, `repeated-addition` or `calculator`, a file, a folder, a glob, or a Hub id as owner/name:subset:split; repeat it for several, and write `0.3*B` for a share
        data: Sources = parsed(ADDITION) => [Reads, Repeats],
        /// `math`, `exact`, `model:DIR`, `python:FILE:FUNCTION` or a URL; repeat it, or join several with ` + `
        reward: Reward = parsed("math") => [Reads, Repeats],
        /// A model with the same tokenizer, towards which the policy is pulled by the reverse KL
        teacher: String = String::new() => [Reads],
        /// A tool that the model may call, as `python:FILE:FUNCTION` or the built-in `calculator`; repeat it for more
        tools: Tools = Tools::default() => [Reads, Repeats],
        /// An environment in TRL's form, as `[NAME=]python:FILE:CLASS`; repeat it, and each row's `environment` picks one. Or an installed taskset, as `verifiers:ID`
        env: Environments = Environments::default() => [Reads, Repeats],
        /// A program that plays each episode against a chat endpoint, as `python:FILE:FUNCTION`
        agent: Python = Python::default() => [Reads],
        /// Rollout server processes
        rollouts: usize = 1 => [within(1, 4096), OnResume],
        /// The GPUs among which each rollout server divides the model, or its processes on a CPU; 0 takes as many as the model needs
        gpus_per_rollout: usize = 0 => [within(0, 64), OnResume, OnHost],
        /// Learner processes
        learners: usize = 1 => [within(1, 4096), OnResume],
        /// Run both roles in one process, which has one device or all cores
        single_node: bool = false => [OnResume],
        /// `auto`, `cpu` or `cuda`
        device: DeviceChoice = DeviceChoice::Auto => [OnResume, OnHost, Reads],
        /// Threads for each process; 0 shares out the cores
        threads: usize = 0 => [within(0, 1024), OnResume, OnHost],
        /// `auto`, `fp32`, `bf16`, which keeps fp32 master weights, or `bf16-pure`, which does not
        precision: Precision = Precision::Auto => [Reads],
        /// `fused` kernels, libtorch's `portable` calls, or `auto`: fused, on a GPU only after a check. `interpreted` is for tests
        kernels: Kernels = Kernels::Auto => [OnResume, Reads],
        /// The most versions by which a trained token may lag; 0 is synchronous, `inf` unbounded, and `auto` chooses for each step. With `--deterministic` the default is 1
        staleness: Staleness = Staleness::Auto,
        /// The largest bound that `auto` may choose
        max_staleness: u64 = 16 => [within(0, MANY), OnResume],
        /// `wait` for slow groups, or train on the first ready and `drop` the stale
        late: Late = Late::Wait,
        /// The correction for stale samples: `trust`, `none`, `token`, `token-tis`, `seq` or `seq-tis`
        tis: Tis = Tis::Trust,
        /// The cap on importance weights in `trust` and the `-tis` modes
        tis_cap: f64 = 2.0 => [Positive],
        /// `grpo` or `ppo`; `sft`, `dpo` and `reward-model` are what those commands set
        algo: Algo = Algo::Grpo => [Reads],
        /// The settings of a paper: `grpo`, `dr-grpo`, `dapo`, `rloo`, `reinforce++`, `gspo` or `cispo`
        recipe: String = String::new(),
        /// The weight of the KL to the starting model; 0 loads no reference
        kl_beta: f64 = 0.0 => [within(0, MANY)],
        /// For `launch dpo`, where the default is 0.1: how strongly the model is held to its start
        beta: f64 = 0.0 => [within(0, MANY)],
        /// The peak learning rate
        lr: f64 = 1e-6 => [within(0, 1)],
        /// Train LoRA adapters of this rank; 0 trains every weight
        lora_rank: usize = 0 => [within(0, 4096), FixedInBranch, Reads],
        /// How the frozen base is held under LoRA: `int8`, `int4`, or `auto` for `precision`
        base_precision: BasePrecision = BasePrecision::Auto => [FixedInBranch],
        /// Training steps
        steps: u64 = 200 => [within(1, 1e9)],
        /// Set `steps` to so many passes over the data; 0 leaves it as it is
        passes: f64 = 0.0 => [within(0, MANY), OnResume],
        /// Groups in a step
        prompts_per_step: usize = 8 => [within(1, MANY)],
        /// Completions of each prompt
        group_size: usize = 8 => [within(1, 4096)],
        /// The longest completion, or turn of an episode, in tokens
        max_new_tokens: usize = 256 => [within(1, MANY), Reads],
        /// A completion, or a turn, also ends with the token that completes this text; repeat it for more
        stop: StopStrings = StopStrings::default() => [Reads, Repeats],
        /// The most turns that the model takes in an episode
        max_turns: usize = 10 => [within(1, 10_000), Reads],
        /// The sampling temperature, which the learner uses too
        temperature: f64 = 1.0 => [within(0, 100)],
        /// Decides the order of prompts and every sampled token
        seed: u64 = 0,
        /// Steps between checkpoints, with one more at the end; 0 saves one only when interrupted
        checkpoint_every: u64 = 50 => [OnResume],
        /// Pin each step to one version, so that timing changes no bit of the result
        deterministic: bool = false,
        /// Copy metrics, settings and samples to this project of Weights & Biases, as PROJECT or ENTITY/PROJECT
        wandb: String = String::new() => [OnResume, Reads];

        prompts: Prompts => [Reads],
        curriculum: Curriculum,
        rewards: Rewards => [OnResume, Reads],
        episodes: Episodes => [Reads],
        advantage: Advantage,
        loss: Loss,
        kl: Kl,
        distill: Distill,
        critic: Critic,
        pretrain: Pretrain,
        lora: Lora,
        optimizer: Optimizer,
        learner: Learner,
        rollout: Rollout,
        eval: Eval => [Reads],
        tls: Tls => [OnResume, Reads],
        prometheus: Prometheus => [OnResume],
        sft: Sft => [Reads],
    }

    Prompts {
        /// The longest prompt, in tokens, after the chat template
        max_tokens: usize = 2048 => [within(1, MANY)],
        /// What a longer prompt causes: `error`, or `skip` the row and count it
        over_long: OverLong = OverLong::Error,
        /// What a row causes when the model cannot be shown all of it, such as its tools, reasoning or pictures: `error`, or `drop` that part
        unseen: Unseen = Unseen::Error,
        /// Show a row's images to a model that can see
        images: bool = true,
        /// A model that takes images of any size is shown at most so many pixels of each; 0 leaves that to its processor
        max_pixels: usize = 0 => [within(0, 1e9)],
        /// When text becomes a user's message to a chat model: `always`, `never`, or `auto` for all but a `prompt` column
        chat: Chat = Chat::Auto,
        /// The column of the prompt; when empty, the usual names are tried
        column: String = String::new(),
        /// The column of the answer, with dots for nested fields; when empty, the usual names are tried
        answer_column: String = String::new(),
        /// A system message for each conversation that has none
        system: String = String::new(),
        /// More variables for the chat template, as a JSON object
        variables: JsonObject = JsonObject::default();
    }

    Curriculum {
        /// A prompt whose samples all got the same reward is left out for so many passes over the data; 0 rests none
        rest_passes: f64 = 0.0 => [within(0, MANY)];
    }

    Rewards {
        /// The interpreter for all that is `python:`, and for Weights & Biases
        python: String = "python3".into() => [OnHost],
        /// Processes for each Python reward, on each rollout server
        python_workers: usize = 2 => [within(1, 1024)],
        /// Requests in flight to each HTTP reward, from each rollout server
        http_concurrency: usize = 8 => [within(1, 1024)],
        /// Headers for an HTTP reward, one a line, in which `$NAME` is read from the environment
        http_headers: String = String::new(),
        /// Seconds for one call of a Python or an HTTP reward, or of a Python loss
        timeout_s: f64 = 30.0 => [within(0.01, MANY)],
        /// The run stops when scoring has failed for this many samples in a row
        max_failures: u64 = 100 => [within(1, 1e9)];
    }

    Episodes {
        /// The most tokens in an episode after its first prompt, sampled or not; 0 gives each turn `max_new_tokens` and 256 more
        max_tokens: usize = 0 => [within(0, MANY)],
        /// A tool's reply is cut after this many characters
        max_tool_chars: usize = 4000 => [within(1, MANY)],
        /// Seconds for one call of a tool, not counting those in which it waits for other calls
        tool_timeout_s: f64 = 60.0 => [within(0.01, MANY), OnResume],
        /// Seconds for an episode, not counting those in which it waits for the model
        timeout_s: f64 = 600.0 => [within(0.01, MANY), OnResume],
        /// Episodes that each rollout server keeps going at once
        in_flight: usize = 512 => [within(1, 16_384), OnResume],
        /// Python processes on each rollout server, among which those are shared out
        python_workers: usize = 2 => [within(1, 1024), OnResume],
        /// For `--env verifiers:ID`, more of that package's `[env]` settings, as a JSON object
        verifiers: JsonObject = JsonObject::default();
    }

    Advantage {
        /// Your own advantages for each group, in place of the baseline's, as `python:FILE:FUNCTION`
        function: Python = Python::default() => [Reads],
        /// Subtracted from a reward: its group's `mean`, that of the others (`leave-one-out`), or `none`
        baseline: Baseline = Baseline::Mean,
        /// Divide by the standard deviation of the group's rewards
        divide_by_std: bool = true,
        /// Give the step's advantages mean 0 and variance 1, over all its tokens
        whiten: bool = false,
        /// The discount for each token, with `baseline = none`
        gamma: f64 = 1.0 => [within(0, 1)],
        /// GAE's lambda, under PPO
        lambda: f64 = 0.95 => [within(0, 1)],
        /// Replace a group whose rewards are all equal with a fresh prompt, up to three times
        filter_flat: bool = false,
        /// Over this last share of `max_new_tokens`, a penalty grows from 0
        overlong_share: f64 = 0.0 => [within(0, 1)],
        /// That penalty at the full length
        overlong_penalty: f64 = 1.0 => [within(0, MANY)];
    }

    Loss {
        /// Your own loss for each token, in place of the surrogate, as `python:FILE:FUNCTION`
        function: Python = Python::default() => [Reads],
        /// Clip each token's ratio (`ppo`), each sequence's mean ratio (`gspo`), or only the weight (`cispo`)
        surrogate: Surrogate = Surrogate::Ppo,
        /// The ratio is clipped below at 1 minus this
        clip_low: f64 = 0.2 => [within(0, 1)],
        /// The ratio is clipped above at 1 plus this; `inf` for no upper clip
        clip_high: f64 = 0.2 => [within(0, INF)],
        /// The clipped ratio's denominator: the learner's `old` policy, or the `sampler`, with `tis = none`
        clip_against: ClipAgainst = ClipAgainst::Old,
        /// Average over each `token`, over each `sequence`, or divide by a `constant` length
        aggregation: Aggregation = Aggregation::Token,
        /// Leave completions that hit the length limit out of the loss
        mask_truncated: bool = false,
        /// Give an importance weight above `tis_cap` the value 0 instead of the cap
        tis_mask: bool = false,
        /// Under `tis = trust`, how far a token's probability may move from the sampler's, the way that it is pushed
        trust_radius: f64 = 0.2 => [within(1e-6, 1)],
        /// Under `tis = trust`, the share of masked tokens at which an update is half its size; `inf` never shrinks one
        trust_halving_share: f64 = 0.01 => [within(1e-6, INF)],
        /// Under a negative advantage, the ratio is also clipped above at this; `inf` for no dual clip
        dual_clip: f64 = INF => [within(1, INF)],
        /// In a mixture of experts, the weight of the routers' balancing loss; by default the model's `router_aux_loss_coef`, up to 0.02
        balancing: f64 = 0.0 => [within(0, 100)],
        /// The weight of a bonus for the policy's entropy
        entropy_bonus: f64 = 0.0 => [within(0, 100)];
    }

    Kl {
        /// Whether the KL goes into the `loss` or into the `reward`
        place: Place = Place::Loss,
        /// `k1`, `k2` or `k3`
        estimator: Estimator = Estimator::K3,
        /// Measure the KL even when `kl_beta` is 0
        watch: bool = false => [OnResume];
    }

    Distill {
        /// With a teacher, the weight of its pull in each token's advantage
        weight: f64 = 1.0 => [within(0, MANY)],
        /// And that of the reward's advantage; 0 only watches the reward, and is the default when none is given
        reward_weight: f64 = 1.0 => [within(0, MANY)];
    }

    Critic {
        /// The reward model that PPO's critic starts from; when empty, the policy with a new head
        model: String = String::new() => [Reads],
        /// The critic's peak learning rate
        lr: f64 = 1e-5 => [within(0, 1)],
        /// Steps in which only the critic learns
        warmup_steps: u64 = 0,
        /// A value is clipped to within this of its value before the step; `inf` for no clip
        clip: f64 = 0.2 => [Positive];
    }

    Pretrain {
        /// Supervised data, as for `launch sft`, whose loss is mixed into each update
        data: Sources = Sources::default() => [Reads],
        /// The weight of that loss
        weight: f64 = 1.0 => [within(0, MANY)],
        /// Rows of it in each step
        rows: usize = 16 => [within(1, MANY)];
    }

    Lora {
        /// An adapter's output is multiplied by this over `lora_rank`
        alpha: f64 = 32.0 => [within(1e-6, MANY), FixedInBranch],
        /// The modules that get adapters, by their names in transformers, such as `q_proj,v_proj`; when empty, all projections
        targets: String = String::new() => [FixedInBranch, Reads],
        /// In a mixture, give each expert adapters too; otherwise only attention has them
        experts: bool = true => [FixedInBranch, Reads];
    }

    Optimizer {
        /// AdamW's first-moment decay
        beta1: f64 = 0.9 => [within(0, 0.999_999)],
        /// AdamW's second-moment decay
        beta2: f64 = 0.999 => [within(0, 0.999_999)],
        /// AdamW's epsilon
        eps: f64 = 1e-8 => [Positive],
        /// Decoupled weight decay, on every parameter
        weight_decay: f64 = 0.0 => [within(0, 100)],
        /// The gradient's norm is clipped to this; `inf` for no clipping
        max_grad_norm: f64 = 1.0 => [Positive],
        /// After warm-up the rate stays `constant`, or falls towards 0: `linear` or `cosine`
        schedule: Schedule = Schedule::Constant,
        /// Steps over which the rate rises to its peak
        warmup_steps: u64 = 0;
    }

    Learner {
        /// Passes over each step's batch
        epochs: usize = 1 => [within(1, 1000)],
        /// Optimizer updates in each pass
        minibatches: usize = 1 => [within(1, MANY)],
        /// Tokens in one forward and backward pass, which changes only memory, speed and rounding; 0 fits the free memory
        micro_batch_tokens: usize = 0 => [within(0, MANY), OnResume],
        /// Skip the passes of samples that can give no gradient
        skip_zero_advantage: bool = true => [OnResume],
        /// In a mixture of experts, train each token through the experts that its sampler chose
        replay_experts: bool = true,
        /// What learners divide: the `optimizer` state, or all `parameters` too. `auto` takes the fastest that fits, and may recompute blocks
        shard: Shard = Shard::Auto => [OnResume],
        /// Keep master weights and moments in the host's memory, and update them there
        offload_optimizer: bool = false => [OnResume],
        /// Recompute each block in the backward pass instead of keeping its activations
        activation_checkpointing: bool = false => [OnResume],
        /// Completions from each step to keep in samples.jsonl, rounded up to whole groups
        logged_samples: usize = 4 => [OnResume],
        /// Keep every sample in tokens.jsonl, with each token's advantage, lag and both log-probabilities
        log_tokens: bool = false => [OnResume],
        /// How many checkpoints to keep
        keep_checkpoints: usize = 2 => [within(1, MANY), OnResume],
        /// How often a run starts again from its last checkpoint after losing a learner
        max_restarts: usize = 2 => [OnResume],
        /// Seconds that a learner waits for another learner, or for any sign of progress from the servers
        timeout_s: f64 = 600.0 => [within(0.1, MANY), OnResume, OnHost];
    }

    Rollout {
        /// Sequences that a server decodes at once; 0 fits twice its share of a step, as far as memory allows
        lanes: usize = 0 => [within(0, MANY), OnResume],
        /// The sampler's precision: `fp32`, `bf16`, `int8`, `fp8` on GPUs that have it, or `auto` for the learner's
        precision: SamplerPrecision = SamplerPrecision::Auto,
        /// The most memory, in GB, for a server's KV cache; 0 takes its share of the free memory
        cache_gb: f64 = 0.0 => [within(0, INF), OnResume],
        /// Keep what prompts have computed, for others that start with the same tokens
        prefix_cache: bool = true => [OnResume],
        /// On a GPU, replay each decode step as a CUDA graph
        cuda_graphs: bool = true => [OnResume],
        /// With `staleness = inf`, how many steps generation may run ahead
        run_ahead: u64 = 16 => [within(0, MANY)],
        /// How many servers learner 0, and each server, passes large transfers of weights on to; 0 leaves all to learner 0
        relay_fanout: usize = 0 => [OnResume],
        /// How often each server is started again after it dies or hangs
        max_restarts: usize = 5 => [OnResume],
        /// Seconds of silence after which a server's leases are issued again, and any worker counts as hung
        lease_timeout_s: f64 = 60.0 => [within(0.1, MANY), OnResume];
    }

    Eval {
        /// Steps between held-out evaluations, which also run at step 0 and at the end; 0 for none. A built-in task has those two by default
        every: u64 = 0,
        /// Sets of held-out prompts, joined with ` + `; when empty, rows of `data` are held out
        data: Sources = Sources::default(),
        /// Train on held-out prompts too, as to see whether a model can learn its rows by heart
        allow_overlap: bool = false,
        /// How many held-out prompts to use, of each set in `eval.data`
        prompts: usize = 256 => [within(1, MANY)],
        /// Completions of each held-out prompt
        samples: usize = 1 => [within(1, 4096)],
        /// The temperature of evaluation; 0 is greedy
        temperature: f64 = 0.0 => [within(0, 100)],
        /// Also keep the checkpoint with the best held-out score
        keep_best: bool = true => [OnResume],
        /// Stop after so many evaluations in a row that are no better than the best; 0 never stops early
        patience: usize = 0 => [OnResume];
    }

    Tls {
        /// A certificate, as a PEM file; when given, gRPC and `launch serve` use TLS
        certificate: String = String::new() => [OnHost],
        /// The file of that certificate's private key
        key: String = String::new() => [OnHost],
        /// The certificate that rollout servers trust; when empty, the learner's own
        authority: String = String::new() => [OnHost],
        /// The name that the learner's certificate is for
        name: String = "localhost".into() => [OnHost];
    }

    Prometheus {
        /// Where each process serves its metrics: port 0 is any free one, another counts up on a host, and empty is nowhere; beyond loopback it needs TLS and a token
        address: String = "127.0.0.1:0".into() => [OnHost];
    }

    Sft {
        /// Start from random weights in the model's shape
        from_scratch: bool = false => [FixedInBranch],
        /// Stop once the held-out accuracy reaches this; 0 never stops early
        target_accuracy: f64 = 0.0 => [within(0, 1)];
    }
}

choices! {
    DeviceChoice { Auto, Cpu, Cuda }
    Precision { Auto, Fp32, Bf16, Bf16Pure }
    BasePrecision { Auto, Int8, Int4 }
    SamplerPrecision { Auto, Fp32, Bf16, Int8, Fp8 }
    Kernels { Auto, Fused, Portable, Interpreted }
    Shard { Auto, Optimizer, Parameters }
    Late { Wait, Drop }
    Tis { None, Token, TokenTis, Seq, SeqTis, Trust }
    Algo { Grpo, Ppo, Sft, Dpo, RewardModel }
    Baseline { Mean, LeaveOneOut, None }
    Surrogate { Ppo, Gspo, Cispo }
    Place { Loss, Reward }
    Estimator { K1, K2, K3 }
    Chat { Auto, Always, Never }
    OverLong { Error, Skip }
    Unseen { Error, Drop }
    ClipAgainst { Old, Sampler }
    Aggregation { Token, Sequence, Constant }
    Schedule { Constant, Linear, Cosine }
}
