//! `launch plan`: the memory that training needs, before anything is loaded.

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_common::config::{DeviceChoice, Overrides, Precision};
use stagger_common::run_model;
use stagger_model::Source;

use crate::console::failure::preflight;
use crate::console::output;
use crate::console::settings::Settings;
use crate::sizing::layouts::Layout;
use crate::sizing::{memory, on_gpus};
use crate::train::{Plan, branch, fit};

#[derive(clap::Args)]
pub struct Arguments {
    /// The parameter count for the table of set-ups [default: the model's, or 7e9 when no setting is given]
    #[arg(long, alias = "params", value_name = "N")]
    parameters: Option<f64>,
    /// The parameters in a LoRA adapter
    #[arg(long, value_name = "N", default_value = "4e7")]
    lora_parameters: f64,
    /// One GPU's memory, in GB of 1e9 bytes. `fits` is for such GPUs, whatever this machine has [default: 80]
    #[arg(long, value_name = "GB")]
    gpu_gb: Option<f64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments { parameters, lora_parameters, .. } = arguments;
    let gpu_gb = arguments.gpu_gb.unwrap_or(80.0);
    let planned = preflight(|| {
        for (flag, value) in
            [("parameters", parameters.unwrap_or(1.0)), ("lora-parameters", lora_parameters), ("gpu-gb", gpu_gb)]
        {
            ensure!(value > 0.0 && value.is_finite(), "`--{flag}` is {value}, and must be above 0");
        }
        let given = branch::settings(&arguments.settings.for_training()?)?;
        if given == Overrides::default() {
            return Ok(None);
        }
        let (config, models) = on_gpus::settle(&given, gpu_gb)?;
        // Nothing is downloaded for GPUs that are elsewhere, unless data is named whose prompts must be measured.
        let is_here =
            config.model == Source::TINY || given.contains("data") || given.resolve()?.device == DeviceChoice::Cpu;
        let is_elsewhere = arguments.gpu_gb.is_some() && !is_here;
        let plan =
            (!is_elsewhere && !lacks_weights(&config.model)).then(|| Plan::without_rewards(&given)).transpose()?;
        Ok(Some((config, models, plan)))
    })?;
    let model = planned.as_ref().map(|(_, models, _)| &models.policy);
    let parameters = parameters.or(model.map(|model| model.parameters() as f64)).unwrap_or(7e9);
    let set_ups = memory::set_ups(parameters, lora_parameters, gpu_gb).map(|row| json!(row));
    let mut result = json!({"parameters": parameters, "set_ups": set_ups});
    let roles = planned.as_ref().map(|(on_gpus, models, plan)| {
        let elsewhere = || Layout::new(on_gpus, models, gpu_gb).needs(models);
        let needs: Vec<_> =
            plan.as_ref().map_or_else(elsewhere, fit::needs).into_iter().filter(|need| need.processes > 0).collect();
        let precision = plan.as_ref().map_or(on_gpus.precision, |plan| plan.job.config.precision);
        let mut totals = json!({
            "total_gb": needs.iter().map(|need| need.processes as f64 * need.total_gb).sum::<f64>(),
            "kv_bytes_per_token": models.policy.cached_per_token() * if precision == Precision::Fp32 { 4 } else { 2 },
            "problem": plan.as_ref().and_then(|plan| fit::check(plan).err()).map(|problem| problem.to_string()),
        });
        on_gpus::verdict(on_gpus, models, gpu_gb)
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| totals[name] = value.clone());
        (needs.iter().map(|need| json!(need)).collect::<Vec<_>>(), totals)
    });
    if arguments.json {
        if let Some((roles, totals)) = roles {
            result["roles"] = roles.into();
            totals.as_object().into_iter().flatten().for_each(|(name, value)| result[name] = value.clone());
        }
        return output::line(result);
    }
    output::line(format!(
        "Model state for {parameters:.3e} parameters: 16 bytes if trained, 2 if frozen; GPUs of {gpu_gb} GB"
    ))?;
    output::table(&set_ups)?;
    let Some((roles, mut totals)) = roles else { return Ok(()) };
    output::line("\nEach process of this run")?;
    output::table(&roles)?;
    output::line("")?;
    let mut layouts = Vec::new();
    for (key, name) in [
        ("layout", "that was asked for"),
        ("smallest_layout", "with the fewest learners"),
        ("cheapest_layout", "with the fewest GPUs"),
    ] {
        let layout = totals.as_object_mut().and_then(|totals| totals.shift_remove(key));
        layouts.extend(layout.filter(|layout| !layout.is_null()).map(|layout| (name, layout)));
    }
    output::fields(false, &totals)?;
    for (name, layout) in layouts {
        output::line(format!("\nThe layout {name}"))?;
        output::fields(false, &layout)?;
    }
    Ok(())
}

fn lacks_weights(model: &str) -> bool {
    let is_weights = |entry: std::fs::DirEntry| entry.path().extension().is_some_and(|kind| kind == "safetensors");
    !run_model::is_run(model) && std::fs::read_dir(model).is_ok_and(|entries| !entries.flatten().any(is_weights))
}
