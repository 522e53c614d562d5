//! The adapter of a run, as PEFT's tensors and config.
//!
//! PEFT cannot put one adapter on top of another. So where a run began from an adapter, the two become one of a
//! greater rank, over the whole model beneath both.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_task::hub::Repository;
use tch::{Device, Kind, Tensor};

use super::change::Change;
use crate::architecture::spec::{LayerSpec, Orientation, Stack};
use crate::weights::lora::{Factors, halves_of, target_of};
use crate::{Lora, Source, Weights};

/// By module, the products that lie between a whole model and the start of a run.
pub(crate) type Beneath = BTreeMap<String, Vec<Factors>>;

/// Nothing, if the adapters of `source` do more than add products to modules that a run could give adapters.
pub(crate) fn products_of(source: &Source) -> Result<Option<Beneath>> {
    let mut changes = source.changes()?;
    let mut beneath = Beneath::new();
    for (module, _) in Lora::candidates(&source.architecture, true).concat() {
        for change in changes.remove(&format!("{module}.weight")).unwrap_or_default() {
            let Change::Add(product) = change else { return Ok(None) };
            beneath.entry(module.clone()).or_default().push(product.read());
        }
    }
    Ok(changes.is_empty().then_some(beneath))
}

pub(crate) struct Written {
    pub tensors: Vec<(String, Tensor)>,
    pub config: Value,
}

/// `base` is a folder, a Hub id or a built-in model.
pub(crate) fn adapter_of(weights: &Weights, lora: &Lora, mut products: Beneath, base: &str) -> Result<Written> {
    let is_nested = weights.architecture.is_nested;
    let mut modules = Lora::candidates(&weights.architecture, true).concat();
    modules.retain(|(_, shape)| shape.len() == 2);
    let mut targets = Vec::new();
    for (module, _) in &modules {
        weights.adapter(module).into_iter().for_each(|own| products.entry(module.clone()).or_default().push(own));
        if products.contains_key(module) && !targets.contains(&target_of(module)) {
            targets.push(target_of(module));
        }
    }
    // vLLM takes only one rank and one scale for all modules, so zeros fill up the lesser ranks.
    let rank_of = |all: &Vec<Factors>| all.iter().map(|each| each.down.size()[0]).sum();
    let rank = products.values().map(rank_of).max().unwrap_or(lora.rank);
    let mut tensors = Vec::new();
    let mut add = |module: &str, halves: [Tensor; 2]| {
        // PEFT passes over a tensor whose name the loaded class lacks, and leaves that module as the base has it.
        for prefix in weights.architecture.prefixes() {
            let names = halves_of(&format!("base_model.model.{}", module.replacen("model.", prefix, 1)));
            tensors.extend(names.into_iter().zip(halves.iter().map(Tensor::shallow_clone)));
        }
    };
    for (module, shape) in modules.iter().filter(|(module, _)| targets.contains(&target_of(module))) {
        let [down, up] =
            [[rank, shape[1]], [shape[0], rank]].map(|shape| Tensor::zeros(shape, (Kind::Float, Device::Cpu)));
        let mut filled = 0;
        for each in products.remove(module).unwrap_or_default() {
            let own = each.down.size()[0];
            down.narrow(0, filled, own).copy_(&each.down);
            up.narrow(1, filled, own).copy_(&(each.up.to_kind(Kind::Float) * (each.scale / lora.scale())));
            filled += own;
        }
        add(module, [down, up]);
    }
    let mut parameters = Vec::new();
    for spec in weights.architecture.specs().filter_map(LayerSpec::experts) {
        // PEFT wraps the experts' module once for each parameter that has an adapter, and the last is outermost.
        let mut wrapped = spec.down.joined.rsplit_once('.').map_or("", |(module, _)| module).to_owned();
        for (stack, own) in
            [&spec.down, &spec.gate_up].into_iter().filter_map(|stack| Some((stack, weights.adapter(&stack.joined)?)))
        {
            add(&wrapped, of_experts(stack, &own, rank));
            wrapped += ".base_layer";
            parameters.extend(
                Some(format!("experts.{}", target_of(&stack.joined))).filter(|name| !parameters.contains(name)),
            );
        }
    }
    // A vision tower has modules of the same names, and PEFT takes those of an MLP to mean a mixture's experts. The pattern
    // matches the text model within the whole, and alone.
    let needs_pattern = (is_nested
        || weights.architecture.experts_per_token() > 0
            && targets.iter().any(|name| ["gate_proj", "up_proj", "down_proj"].contains(name)))
        && !targets.is_empty();
    let pattern = format!(r".*model\.layers\..*\.({})", targets.join("|"));
    let is_folder = base != Source::TINY && Path::new(base).exists();
    let repository = Repository::parse(base).filter(|_| !is_folder);
    let place = if is_folder { std::path::absolute(base)?.display().to_string() } else { base.into() };
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository.map_or(place, Repository::id),
        "revision": repository.and_then(|repository| repository.revision),
        "inference_mode": true,
        "r": rank,
        "lora_alpha": lora.alpha * (rank as f64 / lora.rank as f64),
        "target_modules": if needs_pattern { json!(pattern) } else { json!(targets) },
    });
    if !parameters.is_empty() {
        config["target_parameters"] = parameters.into();
    }
    Ok(Written { tensors, config })
}

/// As `[experts * rank, in]` and `[out, rank * experts]`, with zeros up to that `rank`.
fn of_experts(stack: &Stack, Factors { down, up, .. }: &Factors, rank: i64) -> [Tensor; 2] {
    let [down, up] = [down, up].map(|half| half.to_device(Device::Cpu).to_kind(Kind::Float));
    let lacking = rank - down.size()[1];
    let up = Orientation { is_transposed: false, ..stack.stored }.to_stored(up.constant_pad_nd([0, lacking]));
    [down.constant_pad_nd([0, 0, 0, lacking]).flatten(0, 1), up.permute([1, 2, 0]).flatten(1, 2)]
}
