//! Rotary positions: how fast each pair of a head's values turns, under each kind of scaling.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::architecture::config_file::Keys;

/// Any other key in a config's RoPE settings might change the arithmetic. Text has one position on all of mRoPE's axes.
/// transformers ignores `attn_factor`, and an export must compute there what it computed here.
const KNOWN: &str = "rope_type type rope_theta factor low_freq_factor high_freq_factor original_max_position_embeddings \
    partial_rotary_factor attention_factor mscale mscale_all_dim beta_fast beta_slow truncate short_factor long_factor \
    mrope_section mrope_interleaved finetuned attn_factor";
const ORIGINAL: &str = "original_max_position_embeddings";
const THETA: f64 = 1e4;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians a position, for each pair. Values beyond the last pair do not turn.
    pub frequencies: Vec<f32>,
    /// Multiplies the pairs as they turn.
    pub gain: f64,
    /// LongRoPE's frequencies for a sequence that may grow beyond so many tokens.
    pub long: Option<(usize, Vec<f32>)>,
    /// The tokens that the scaling itself makes room for.
    pub context: usize,
}

impl Rope {
    /// For a layer that has no positions.
    pub fn none(head_size: i64) -> Self {
        Self { frequencies: vec![0.0; head_size as usize / 2], gain: 1.0, long: None, context: 0 }
    }

    /// A config's RoPE settings, from where transformers 4 or 5 keeps them.
    pub fn settings(config: &Keys) -> Result<Keys> {
        let scaling = config.section("rope_scaling")?;
        let parameters = config.section("rope_parameters")?;
        let theta = config.get::<f64>("rope_theta")?;
        let scaled_theta = scaling.get("rope_theta")?.or(theta).unwrap_or(THETA);
        ensure!(
            scaling.0.is_empty() || parameters.get::<f64>("rope_theta")?.is_none_or(|own| own == scaled_theta),
            "`rope_scaling` stands beside `rope_parameters`, whose `rope_theta` transformers then drops; \
             move the scaling's keys into `rope_parameters`"
        );
        let mut own = if scaling.0.is_empty() { parameters } else { scaling };
        // At the top of a config, this one key wins over the same key within the settings.
        own.0.extend(config.get::<Value>(ORIGINAL)?.map(|original| (ORIGINAL.into(), original)));
        Ok(own.over(json!({"rope_theta": theta, "partial_rotary_factor": config.0.get("partial_rotary_factor")})))
    }

    pub fn kind(settings: &Keys) -> Result<String> {
        Ok(settings.get("rope_type")?.or(settings.get("type")?).unwrap_or("default".into()))
    }

    /// `width` values of each head turn. `context` is the config's `max_position_embeddings`.
    pub fn new(settings: &Keys, width: i64, context: usize) -> Result<Self> {
        let kind = Self::kind(settings)?;
        ensure!(width > 0 && width % 2 == 0, "RoPE would turn {width} values of a head, which must be an even number");
        let theta: f64 = settings.get("rope_theta")?.unwrap_or(THETA);
        let plain = Vec::from_iter((0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)));
        let given = |key: &str| settings.need::<f64>(key).context("the RoPE scaling is incomplete");
        let original: f64 = settings.get(ORIGINAL)?.unwrap_or(context as f64);
        let stretch = settings.get("factor")?.unwrap_or(context as f64 / original);
        // Each frequency keeps a share of its speed, and the rest is slowed by the factor.
        let blend = |kept: &dyn Fn(f64, f64) -> f64| -> Vec<f32> {
            let each = plain.iter().enumerate().map(|(pair, speed)| (speed, kept(pair as f64, *speed).clamp(0.0, 1.0)));
            each.map(|(speed, kept)| (speed * (kept + (1.0 - kept) / stretch)) as f32).collect()
        };
        let mut rope = Self { frequencies: blend(&|_, _| 1.0), ..Self::none(width) };
        match kind.as_str() {
            "default" => {}
            "linear" => rope.frequencies = given("factor").map(|_| blend(&|_, _| 0.0))?,
            // The other pairs stand still, but keep their places, and so each value has the partner that it would have had.
            "proportional" => {
                let share: f64 = settings.get("partial_rotary_factor")?.unwrap_or(1.0);
                let factor: f32 = settings.get("factor")?.unwrap_or(1.0);
                let turning = (share * width as f64 / 2.0) as usize;
                for (pair, speed) in rope.frequencies.iter_mut().enumerate() {
                    *speed = if pair < turning { *speed / factor } else { 0.0 };
                }
            }
            "llama3" => {
                // Pairs that turn often within the original context keep their speed.
                let low = given("low_freq_factor")?;
                let high = given("high_freq_factor")?;
                let _ = given("factor")?;
                rope.frequencies = blend(&|_, speed| (original * speed / TAU - low) / (high - low));
            }
            "yarn" => {
                let [first, last] = yarn_ramp(settings, width as f64, theta, original)?;
                rope.frequencies = blend(&|pair, _| 1.0 - (pair - first) / (last - first));
                let gain = |weight: f64| 1.0 + 0.1 * weight * stretch.max(1.0).ln();
                let weights = settings.get::<f64>("mscale")?.zip(settings.get::<f64>("mscale_all_dim")?);
                let weights = weights.filter(|(own, all)| own * all != 0.0);
                rope.gain = weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
                rope.context = (original * stretch) as usize;
            }
            "longrope" => {
                let slowed = |key: &str| -> Result<Vec<f32>> {
                    let factors: Vec<f64> = settings.need(key)?;
                    ensure!(
                        factors.len() == plain.len(),
                        "`{key}` has {} numbers for {} pairs",
                        factors.len(),
                        plain.len()
                    );
                    Ok(plain.iter().zip(factors).map(|(speed, factor)| (speed / factor) as f32).collect())
                };
                rope.frequencies = slowed("short_factor")?;
                rope.long = Some((original as usize, slowed("long_factor")?));
                rope.gain = (1.0 + stretch.max(1.0).ln() / original.ln()).sqrt();
            }
            other => bail!(
                "the RoPE scaling `{other}` is not supported; use none, linear, llama3, yarn, longrope or proportional"
            ),
        }
        if matches!(kind.as_str(), "yarn" | "longrope") {
            rope.gain = settings.get("attention_factor")?.unwrap_or(rope.gain);
        }
        let unknown = settings.0.keys().find(|key| !KNOWN.split_whitespace().any(|known| known == *key));
        unknown.map_or(Ok(rope), |key| bail!("the RoPE setting `{key}` is not supported"))
    }
}

/// The pair at which YaRN starts to slow the frequencies, and the one from which it slows them fully.
fn yarn_ramp(settings: &Keys, width: f64, theta: f64, original: f64) -> Result<[f64; 2]> {
    let pair = |key: &str, usual: f64| -> Result<f64> {
        let turns = settings.get::<f64>(key)?.filter(|turns| *turns != 0.0).unwrap_or(usual);
        Ok(width * (original / (turns * TAU)).ln() / (2.0 * theta.ln()))
    };
    let mut first = pair("beta_fast", 32.0)?;
    let mut last = pair("beta_slow", 1.0)?;
    if settings.get("truncate")? != Some(false) {
        (first, last) = (first.floor(), last.ceil());
    }
    let first = first.max(0.0);
    let last = last.min(width - 1.0);
    Ok([first, if first == last { last + 0.001 } else { last }])
}
