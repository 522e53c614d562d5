//! `launch plan`: the memory that training needs, before anything is loaded.

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_lab::memory;

use crate::failure::preflight;
use crate::output;
use crate::settings::Settings;
use crate::train::{Plan, fit};

#[derive(clap::Args)]
pub struct Arguments {
    /// The parameter count for the table of set-ups [default: the model's, or 7e9 when no setting is given]
    #[arg(long, alias = "params", value_name = "N")]
    parameters: Option<f64>,
    /// The parameters in a LoRA adapter
    #[arg(long, value_name = "N", default_value = "4e7")]
    lora_parameters: f64,
    /// One GPU's memory, in GB of 1e9 bytes
    #[arg(long, value_name = "GB", default_value_t = 80.0)]
    gpu_gb: f64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments { parameters, lora_parameters, gpu_gb, .. } = arguments;
    let plan = preflight(|| {
        for (flag, value) in
            [("parameters", parameters.unwrap_or(1.0)), ("lora-parameters", lora_parameters), ("gpu-gb", gpu_gb)]
        {
            ensure!(value > 0.0 && value.is_finite(), "`--{flag}` is {value}, and must be above 0");
        }
        let given = arguments.settings.overrides()?;
        (given != Overrides::default()).then(|| Plan::without_rewards(&given)).transpose()
    })?;
    let model = plan.as_ref().map(|plan| &plan.job.source.architecture);
    let parameters = parameters.or(model.map(|model| model.parameters() as f64)).unwrap_or(7e9);
    let set_ups = memory::set_ups(parameters, lora_parameters, gpu_gb).map(|row| json!(row));
    let mut result = json!({"parameters": parameters, "set_ups": set_ups});
    let roles = plan.as_ref().map(|plan| {
        let needs = fit::needs(plan).into_iter().filter(|need| need.processes > 0).collect::<Vec<_>>();
        let totals = json!({
            "total_gb": needs.iter().map(|need| need.processes as f64 * need.total_gb).sum::<f64>(),
            "kv_bytes_per_token": plan.job.source.architecture.cached_per_token() * plan.job.compute.kind.elt_size_in_bytes(),
            "problem": fit::check(plan).err().map(|problem| problem.to_string()),
        });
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
    let Some((roles, totals)) = roles else { return Ok(()) };
    output::line("\nEach process of this run")?;
    output::table(&roles)?;
    output::line("")?;
    output::fields(false, &totals)
}
