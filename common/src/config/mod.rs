//! Every setting, declared once with its default and its help. Each top-level setting is also a flag.

mod declare;
mod layers;
mod validate;

pub use declare::{Setting, Staleness};
use declare::{choices, settings};
pub use layers::Overrides;

/// The version of `config.toml` and of the run folder around it.
pub const FORMAT: u32 = 1;

settings! {
    Config {
        /// The built-in `tiny`, a Hugging Face model id, or a folder
        model: String = "tiny".into(),
        /// The built-in `addition`, or a JSONL file of prompts and answers
        data: String = "addition".into(),
        /// `exact` or `math`
        reward: String = "math".into(),
        /// Rollout server processes
        rollouts: usize = 1,
        /// Learner processes
        learners: usize = 1,
        /// Run both roles in one process, which has one device or all cores
        single_node: bool = false,
        /// `auto`, `cpu` or `cuda`
        device: DeviceChoice = DeviceChoice::Auto,
        /// Threads for each process; 0 shares out the cores
        threads: usize = 0,
        /// `auto`, `fp32`, or `bf16`, which keeps fp32 master weights
        precision: Precision = Precision::Auto,
        /// The most versions by which a trained token may lag; 0 is synchronous, `inf` unbounded
        staleness: Staleness = Staleness::Bounded(1),
        /// `wait` for slow groups, or train on the first ready and `drop` the stale
        late: Late = Late::Wait,
        /// The importance weight: `none`, `token`, `token-tis`, `seq` or `seq-tis`
        tis: Tis = Tis::TokenTis,
        /// The cap on importance weights in the `-tis` modes
        tis_cap: f64 = 2.0,
        /// The algorithm: `grpo`
        algo: Algo = Algo::Grpo,
        /// The weight of the KL to the starting model; 0 loads no reference
        kl_beta: f64 = 0.0,
        /// The peak learning rate
        lr: f64 = 1e-6,
        /// Training steps
        steps: u64 = 200,
        /// Groups in a step
        prompts_per_step: usize = 8,
        /// Completions of each prompt
        group_size: usize = 8,
        /// The longest completion, in tokens
        max_new_tokens: usize = 256,
        /// The sampling temperature, which the learner uses too
        temperature: f64 = 1.0,
        /// Decides the order of prompts and every sampled token
        seed: u64 = 0,
        /// Steps between checkpoints, with one more at the end; 0 saves one only when interrupted
        checkpoint_every: u64 = 50,
        /// Pin each step to one version, so that timing changes no bit of the result
        deterministic: bool = false;

        prompts: Prompts,
        loss: Loss,
        optimizer: Optimizer,
        learner: Learner,
        rollout: Rollout,
        eval: Eval,
        tls: Tls,
        sft: Sft,
    }

    Prompts {
        /// The longest prompt, in tokens, after the chat template
        max_tokens: usize = 2048,
        /// What a longer prompt causes: `error`, or `skip` the row and count it
        over_long: OverLong = OverLong::Error,
        /// When text becomes a user's message to a chat model: `always`, `never`, or `auto` for all but a `prompt` column
        chat: Chat = Chat::Auto;
    }

    Loss {
        /// The ratio is clipped below at 1 minus this
        clip_low: f64 = 0.2,
        /// The ratio is clipped above at 1 plus this; `inf` for no upper clip
        clip_high: f64 = 0.2,
        /// The clipped ratio's denominator: the learner's `old` policy, or the `sampler`, with `tis = none`
        clip_against: ClipAgainst = ClipAgainst::Old,
        /// Average over each `token`, over each `sequence`, or divide by a `constant` length
        aggregation: Aggregation = Aggregation::Token,
        /// Leave completions that hit the length limit out of the loss
        mask_truncated: bool = false;
    }

    Optimizer {
        /// AdamW's first-moment decay
        beta1: f64 = 0.9,
        /// AdamW's second-moment decay
        beta2: f64 = 0.999,
        /// AdamW's epsilon
        eps: f64 = 1e-8,
        /// Decoupled weight decay, on every parameter
        weight_decay: f64 = 0.0,
        /// The gradient's norm is clipped to this; `inf` for no clipping
        max_grad_norm: f64 = 1.0,
        /// After warm-up the rate stays `constant`, or falls towards 0: `linear` or `cosine`
        schedule: Schedule = Schedule::Constant,
        /// Steps over which the rate rises to its peak
        warmup_steps: u64 = 0;
    }

    Learner {
        /// Passes over each step's batch
        epochs: usize = 1,
        /// Optimizer updates in each pass
        minibatches: usize = 1,
        /// Tokens in one forward and backward pass; changes memory and speed, never the result
        micro_batch_tokens: usize = 1280,
        /// Skip the passes of samples that can give no gradient
        skip_zero_advantage: bool = true,
        /// Recompute each block in the backward pass instead of keeping its activations
        activation_checkpointing: bool = false,
        /// Completions from each step to keep in samples.jsonl
        logged_samples: usize = 4,
        /// How many checkpoints to keep
        keep_checkpoints: usize = 2,
        /// How often a run starts again from its last checkpoint after losing a learner
        max_restarts: usize = 2,
        /// Seconds that a learner waits for another learner, or for any sign of progress from the servers
        timeout_s: f64 = 600.0;
    }

    Rollout {
        /// Sequences that a server decodes at once; 0 fits twice its share of a step, up to 512
        lanes: usize = 0,
        /// The most memory, in GB, for a server's KV cache; requests wait when it is full
        cache_gb: f64 = 8.0,
        /// On a GPU in bf16, replay each decode step as a CUDA graph
        cuda_graphs: bool = true,
        /// With `staleness = inf`, how many steps generation may run ahead
        run_ahead: u64 = 16,
        /// How often each server is started again after it dies or hangs
        max_restarts: usize = 5,
        /// Seconds of silence after which a server's leases are issued again, and any worker counts as hung
        lease_timeout_s: f64 = 60.0;
    }

    Eval {
        /// Steps between held-out evaluations, which also run at step 0 and at the end; 0 for none
        every: u64 = 0,
        /// A file of held-out prompts; when empty, rows of `data` are held out
        data: String = String::new(),
        /// How many held-out prompts to use
        prompts: usize = 256,
        /// Completions of each held-out prompt
        samples: usize = 1,
        /// The temperature of evaluation; 0 is greedy
        temperature: f64 = 0.0;
    }

    Tls {
        /// The learner's certificate, as a PEM file; when given, all gRPC traffic uses TLS
        certificate: String = String::new(),
        /// The file of that certificate's private key
        key: String = String::new(),
        /// The certificate that rollout servers trust; when empty, the learner's own
        authority: String = String::new(),
        /// The name that the learner's certificate is for
        name: String = "localhost".into();
    }

    Sft {
        /// Start from random weights in the model's shape
        from_scratch: bool = false,
        /// Stop once a sampled held-out answer is exactly right with this probability; 0 never stops early
        target_accuracy: f64 = 0.0;
    }
}

choices! {
    DeviceChoice { Auto, Cpu, Cuda }
    Precision { Auto, Fp32, Bf16 }
    Late { Wait, Drop }
    Tis { None, Token, TokenTis, Seq, SeqTis }
    Algo { Grpo }
    Chat { Auto, Always, Never }
    OverLong { Error, Skip }
    ClipAgainst { Old, Sampler }
    Aggregation { Token, Sequence, Constant }
    Schedule { Constant, Linear, Cosine }
}

impl Config {
    /// The text of `config.toml`.
    pub fn to_toml(&self) -> String {
        format!("format = {FORMAT}\n{}", toml::to_string(self).expect("settings are plain values"))
    }

    /// How many sequences each rollout server decodes at once.
    pub fn lanes(&self) -> usize {
        let largest_group = self.group_size.max(self.eval.samples);
        match self.rollout.lanes {
            _ if self.deterministic => largest_group,
            0 => (2 * self.prompts_per_step.div_ceil(self.rollouts) * self.group_size).min(512).max(largest_group),
            lanes => lanes,
        }
    }
}
