//! Finds, for each tensor in an adapter's file, the parameter that it changes and how.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::change::{Change, Changes, Product};
use super::{Adapter, MERGE_IT, WEIGHTS_FILE};
use crate::Architecture;
use crate::architecture::spec::{Named, Stack};
use crate::files::names::{EMBEDDING, HEAD, SCORE, Tensors, divide_experts, own_name};
use crate::files::stored::{StoredTensor, shape_of};
use crate::weights::lora::{halves_of, target_of};

/// In the names of the tensors that play a part only in training, or only while the adapter is turned off.
const UNUSED: [&str; 3] = [".lora_velora_", ".lora_monteclora_", ".original_module."];
/// What PEFT puts between a module's name and that of its tensor.
const WRAPPERS: [&str; 4] = [".base_layer", ".token_adapter", ".modules_to_save.default", ".modules_to_save"];

/// The name in the model that the adapter was made for.
fn unwrapped(stored: &str) -> String {
    let name = stored.trim_start_matches("base_model.model.");
    // Two adapters on one module of experts differ only by a wrapper.
    let is_on_experts = name.contains(".experts.base_layer.lora_");
    WRAPPERS.iter().filter(|_| !is_on_experts).fold(name.into(), |name: String, wrapper| name.replace(wrapper, ""))
}

fn module_of(parameter: &str) -> &str {
    parameter.rsplit_once('.').map_or(parameter, |(module, _)| module)
}

struct Reader<'a> {
    adapter: &'a Adapter,
    /// By their own names, those that no parameter has taken yet.
    left: Tensors<'a>,
    /// For each own name of a module, the one that the config's patterns know.
    modules: BTreeMap<String, String>,
    changes: Changes<'a>,
}

impl Adapter {
    fn reader(&self) -> Result<Reader<'_>> {
        let file = SafeTensors::deserialize(&self.weights).with_context(|| format!("{WEIGHTS_FILE} is damaged"))?;
        let mut reader =
            Reader { adapter: self, left: Tensors::new(), modules: BTreeMap::new(), changes: Changes::new() };
        for (stored, tensor) in file.tensors() {
            if UNUSED.iter().any(|unused| stored.contains(unused)) {
                continue;
            }
            let name = unwrapped(&stored);
            let own = own_name(&name);
            if let Some(((own, _), (given, _))) = own.split_once(".lora_").zip(name.split_once(".lora_")) {
                reader.modules.insert(own.into(), given.trim_end_matches(".base_layer").into());
            }
            reader.left.insert(own, tensor);
        }
        Ok(reader)
    }

    /// The rows of its own copy of the embedding or the output layer, which may have been resized.
    pub fn vocabulary(&self) -> Result<Option<i64>> {
        let tensors = self.reader()?.left;
        Ok(tensors.get(EMBEDDING).or(tensors.get(HEAD)).and_then(|matrix| shape_of(matrix).first().copied()))
    }

    /// How many tokens its factors on either of those are for.
    pub fn vocabulary_of_factors(&self) -> Result<Option<i64>> {
        let tensors = self.reader()?.left;
        let size = |name: &str, dimension: usize| shape_of(tensors.get(name)?).get(dimension).copied();
        Ok(size("lm_head.lora_B.weight", 0).or(size("model.embed_tokens.lora_embedding_A", 1)))
    }

    pub fn is_classifier(&self) -> Result<bool> {
        Ok(self.reader()?.left.contains_key(SCORE))
    }

    /// Each of the adapter's tensors must fit one of `parameters`, which have both the embedding and the output layer.
    pub fn changes(&self, architecture: &Architecture, parameters: &[Named]) -> Result<Changes<'_>> {
        let mut reader = self.reader()?;
        divide_experts(&mut reader.left, architecture)?;
        reader.share_what_is_tied();
        for (name, shape) in parameters {
            reader.take_whole(name, shape)?;
            match (name.rsplit_once('.'), &shape[..]) {
                (Some((module, "weight")), &[outputs, inputs]) => {
                    reader.take_rows(module, [outputs, inputs])?;
                    reader.take_product(module, [outputs, inputs])?;
                }
                (Some((module, "bias")), _) => reader.take_bias(module, shape)?,
                _ => {}
            }
        }
        architecture.stacks().try_for_each(|stack| reader.take_experts(stack))?;
        match reader.left.keys().next() {
            Some(stray) if stray.ends_with(".lora_B.bias") => bail!(
                "the adapter's `lora_bias` adds {stray} to a module that has no bias, so no model of this family holds it"
            ),
            Some(stray) => bail!("the adapter's {stray} fits nothing in its base; {MERGE_IT}"),
            None => Ok(reader.changes),
        }
    }

    /// Whether PEFT gave the adapter a copy of a module, and left the base's own as it was.
    fn has_copy_of(&self, module: &str) -> bool {
        let listed = self.config["modules_to_save"].as_array().into_iter().flatten().filter_map(|name| name.as_str());
        listed.map(target_of).any(|name| module.ends_with(name))
    }

    /// The tokens whose rows it has for a module: one list for the embedding, or a list for each module's name.
    fn token_indices(&self, module: &str) -> Option<Vec<i64>> {
        let given = self.config.get("token_indices").unwrap_or(&self.config["trainable_token_indices"]);
        let list = given.as_object().map_or(Some(given), |lists| {
            let of =
                |module: &str| lists.iter().find(|(name, _)| module.ends_with(&name.replace("language_model.", "")));
            of(module).or_else(|| of(module_of(EMBEDDING))).map(|(_, list)| list)
        });
        serde_json::from_value(list?.clone()).ok()
    }
}

impl<'a> Reader<'a> {
    /// A tied pair is one matrix to PEFT, but for the copies and the products, which each belong to one of the two.
    fn share_what_is_tied(&mut self) {
        if !self.adapter.is_base_tied {
            return;
        }
        let is_kept_tied = self.adapter.config["ensure_weight_tying"] == true;
        let [rows, head_rows] = [EMBEDDING, HEAD].map(|name| format!("{}.trainable_tokens_delta", module_of(name)));
        for (from, to) in [(EMBEDDING, HEAD), (HEAD, EMBEDDING), (&rows, &head_rows)] {
            let is_shared = is_kept_tied || !self.adapter.has_copy_of(module_of(from));
            if let Some(tensor) = self.left.get(from).filter(|_| is_shared).cloned() {
                self.left.entry(to.into()).or_insert(tensor);
            }
        }
    }

    fn take(&mut self, name: &str, shape: &[i64]) -> Result<Option<StoredTensor<'a>>> {
        self.left.remove(name).map(|tensor| StoredTensor::new(name, &tensor, shape)).transpose()
    }

    fn push(&mut self, parameter: &str, change: Change<'a>) {
        self.changes.entry(parameter.into()).or_default().push(change);
    }

    fn take_whole(&mut self, name: &str, shape: &[i64]) -> Result<()> {
        self.take(name, shape)?.into_iter().for_each(|whole| self.push(name, Change::Replace(whole)));
        Ok(())
    }

    fn take_rows(&mut self, module: &str, [count, width]: [i64; 2]) -> Result<()> {
        // Despite their name, these are the rows themselves.
        let name = format!("{module}.trainable_tokens_delta");
        let Some(rows) = self.left.remove(&name) else { return Ok(()) };
        let indices = self.adapter.token_indices(module).filter(|all| all.iter().all(|id| (0..count).contains(id)));
        let indices = indices.with_context(|| {
            format!("the adapter's `trainable_token_indices` must list tokens below {count} for {module}")
        })?;
        let rows = StoredTensor::new(&name, &rows, &[indices.len() as i64, width])?;
        self.push(&format!("{module}.weight"), Change::SetRows { indices, rows });
        Ok(())
    }

    /// The product for `[out, in]`, and its rank, if the adapter has these two halves. Their rank holds so many `experts`.
    fn take_halves(
        &mut self,
        [down, up]: &[String; 2],
        [experts, outputs, inputs]: [i64; 3],
        given_name: &str,
    ) -> Result<Option<(Product<'a>, i64)>> {
        let Some(first) = self.left.remove(down) else { return Ok(None) };
        let rank = shape_of(&first).first().map_or(1, |ranks| (ranks / experts).max(1));
        let product = Product {
            down: StoredTensor::new(down, &first, &[experts * rank, inputs])?,
            up: self.take(up, &[outputs, experts * rank])?.with_context(|| format!("the adapter lacks {up}"))?,
            scale: self.adapter.scale(given_name, rank),
        };
        Ok(Some((product, rank)))
    }

    fn take_product(&mut self, module: &str, [outputs, inputs]: [i64; 2]) -> Result<()> {
        let Some(mut given) = self.modules.get(module).cloned() else { return Ok(()) };
        let parameter = format!("{module}.weight");
        // PEFT's patterns know a target that is a parameter, such as a router, by the parameter's name.
        let targets = self.adapter.config["target_parameters"].as_array().into_iter().flatten();
        if targets.filter_map(|target| target.as_str()).any(|target| format!("{given}.weight").ends_with(target)) {
            given += ".weight";
        }
        let of_embedding = ["A", "B"].map(|half| format!("{module}.lora_embedding_{half}"));
        let mut lengths = (outputs, 1);
        if let Some((product, _)) = self.take_halves(&of_embedding, [1, inputs, outputs], &given)? {
            self.push(&parameter, Change::AddTransposed(product));
            lengths = (inputs, 0);
        } else if let Some((product, rank)) = self.take_halves(&halves_of(module), [1, outputs, inputs], &given)? {
            if let Some(start) = self.adapter.start {
                ensure!(
                    parameter != HEAD,
                    "the adapter's `init_lora_weights` is not supported on {module}; {MERGE_IT}"
                );
                self.push(&parameter, Change::Subtract { start, rank, scale: product.scale });
            }
            let own_rank = self.adapter.rank_of_tied_head(&given).filter(|_| parameter == HEAD);
            let scale = own_rank.map_or(product.scale, |rank| self.adapter.scale(&given, rank));
            self.push(&parameter, Change::Add(Product { scale, ..product }));
        }
        let (count, dimension) = lengths;
        if let Some(lengths) = self.take(&format!("{module}.lora_magnitude_vector"), &[count])? {
            self.push(&parameter, Change::SetLengths { lengths, dimension });
        }
        Ok(())
    }

    /// After the product of the same module, whose scale it has.
    fn take_bias(&mut self, module: &str, shape: &[i64]) -> Result<()> {
        let last = self.changes.get(&format!("{module}.weight")).and_then(|changes| changes.last());
        if let Some(&Change::Add(Product { scale, .. })) = last
            && let Some(bias) = self.take(&format!("{module}.lora_B.bias"), shape)?
        {
            self.push(&format!("{module}.bias"), Change::AddBias { bias, scale });
        }
        Ok(())
    }

    /// Of the adapters on a module of experts, only their shapes say which is on which parameter.
    fn take_experts(&mut self, Stack { joined, tensors, shape, stored, .. }: &Stack) -> Result<()> {
        let [all, outputs, inputs] = *shape;
        let has = |name: &String, dimension: usize, size: i64| {
            self.left.get(name).is_some_and(|half: &TensorView| shape_of(half).get(dimension) == Some(&size))
        };
        let fits = |module: &String| {
            let [down, up] = halves_of(module);
            has(&down, 1, inputs) && has(&up, 0, outputs)
        };
        let experts = module_of(joined);
        let Some(module) = [experts.to_owned(), format!("{experts}.base_layer")].into_iter().find(fits) else {
            return Ok(());
        };
        ensure!(
            self.adapter.start.is_none(),
            "the adapter's `init_lora_weights` is not supported on experts; {MERGE_IT}"
        );
        let given = joined.replace(experts, &self.modules[&module]);
        let Some((product, _)) = self.take_halves(&halves_of(&module), *shape, &given)? else { return Ok(()) };
        // A tensor holds some rows of one expert's matrix, or the matrices of all.
        let each = all * outputs / tensors.len() as i64;
        for (first, (name, _)) in (0..).step_by(each as usize).zip(tensors) {
            let up = product.up.rows(first % outputs..first % outputs + each.min(outputs));
            let own = first / outputs..(first + each - 1) / outputs + 1;
            self.push(
                name,
                Change::AddToExperts {
                    product: Product { up, ..product.clone() },
                    all,
                    own,
                    is_transposed: stored.is_transposed,
                },
            );
        }
        Ok(())
    }
}
