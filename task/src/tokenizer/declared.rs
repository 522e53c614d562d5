//! The tokens that a model's other files add to its `tokenizer.json`, read as transformers reads them.

use anyhow::{Result, anyhow};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::{ModelFolder, Variables};

/// In the order in which those that the vocabulary lacks get their ids.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) struct Declared {
    pub tokenizer: tokenizers::Tokenizer,
    /// `tokenizer_config.json`, with all that it leaves to older files and to its class.
    pub config: Value,
}

impl Declared {
    pub fn read(files: &impl ModelFolder) -> Result<Self> {
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(files.required("tokenizer.json")?)
            .map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        // A saved tokenizer may remember the padding and truncation of its last use.
        let padding = tokenizer.get_padding().map(|padding| padding.pad_token.clone());
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;

        let stored = files.json("tokenizer_config.json")?;
        let mut config = Map::from_iter(fields(&class_defaults(&stored)).map(owned));
        if let Some(padding) = padding {
            config.entry("pad_token").or_insert(padding.into());
        }
        let is_unknown = |token: &Value| token.as_str().is_some_and(|text| tokenizer.token_to_id(text).is_none());
        config.retain(|name, token| !(name.ends_with("_token") && is_unknown(token)));
        config.extend(fields(&stored).map(owned));
        let mut listed = Vec::from_iter(fields(&stored["added_tokens_decoder"]).map(owned));
        if stored.get("added_tokens_decoder").is_none() {
            config.extend(fields(&files.json("special_tokens_map.json")?).map(owned));
            let present = tokenizer.get_added_vocabulary().get_vocab();
            let older = files.json("added_tokens.json")?;
            let missing = fields(&older).filter(|(text, _)| !present.contains_key(*text));
            listed.extend(missing.map(|(text, id)| (id.to_string(), json!(text))));
        }
        listed.sort_by_key(|(id, _)| id.parse::<u32>().ok());
        let mut declared = Self { tokenizer, config: config.into() };
        declared.add(listed.iter().map(|(_, token)| token))?;
        Ok(declared)
    }

    /// `bos_token` and its like, as a template gets them.
    pub fn named(&self) -> Variables {
        self.named_tokens().map(|(name, token)| (name.to_owned(), text_of(token).into())).collect()
    }

    /// The fields of `tokenizer_config.json` with which transformers reads `tokenizer.json` as it is. Given the name of
    /// a model's own class, it keeps only the vocabulary and splits text by that class's rules.
    pub fn portable_config(&self) -> Value {
        let defaults = class_defaults(&self.config);
        let kept = fields(&defaults).filter_map(|(name, _)| Some((name.clone(), self.config.get(name)?.clone())));
        let mut portable = Value::Object(kept.collect());
        portable["tokenizer_class"] = "PreTrainedTokenizerFast".into();
        // Under that class transformers 4 would add `token_type_ids`, which `generate` refuses.
        portable["model_input_names"] = json!(["input_ids", "attention_mask"]);
        portable
    }

    fn named_tokens(&self) -> impl Iterator<Item = (&str, &Value)> {
        let usual = ROLES.into_iter().map(|role| (role, &self.config[role]));
        let own = fields(&self.config).filter(|(name, _)| name.ends_with("_token") && !ROLES.contains(&name.as_str()));
        let more = own.chain(fields(&self.config["extra_special_tokens"])).map(|(name, token)| (name.as_str(), token));
        usual.chain(more).filter(|(_, token)| !text_of(token).is_empty())
    }

    /// The `listed` tokens overrule those of `tokenizer.json`. Then come the special ones that neither has.
    fn add<'a>(&mut self, listed: impl Iterator<Item = &'a Value>) -> Result<()> {
        let named = Vec::from_iter(self.named_tokens().map(|(_, token)| token));
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|name| self.config[name].as_array());
        let special = Vec::from_iter(named.iter().copied().chain(lists.into_iter().flatten().flatten()));
        let is_among = |tokens: &[&Value], text: &str| tokens.iter().any(|token| text_of(token) == text);
        let present = self.tokenizer.get_added_vocabulary();
        let stored = |text: &str| present.get_added_tokens_decoder().get(present.get_vocab().get(text)?);

        let mut added = Vec::new();
        for token in listed {
            let is_special =
                if token.is_string() { is_among(&special, text_of(token)) } else { token["special"] == true };
            let token = added_token(token, is_special);
            if stored(&token.content) != Some(&token) {
                let is_special = is_special || is_among(&named, &token.content);
                added.push(token.special(is_special));
            }
        }
        for token in special.iter().map(|token| added_token(token, true)) {
            if stored(&token.content).is_none() && added.iter().all(|earlier| earlier.content != token.content) {
                added.push(token);
            }
        }
        if !added.is_empty() {
            self.tokenizer.add_tokens(added).map_err(|error| anyhow!("tokenizer_config.json: {error}"))?;
        }
        Ok(())
    }
}

/// What a config may leave out, since its class in transformers has it.
fn class_defaults(config: &Value) -> Value {
    let end = "<|endoftext|>";
    match config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast") {
        "LlamaTokenizer" => {
            json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "padding_side": "left"})
        }
        "GemmaTokenizer" => json!({
            "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>",
            "padding_side": "left",
        }),
        "GPT2Tokenizer" => json!({"bos_token": end, "eos_token": end, "unk_token": end, "pad_token": null}),
        "Qwen2Tokenizer" | "Qwen3_5Tokenizer" => json!({"eos_token": end, "unk_token": end, "pad_token": end}),
        _ => json!({}),
    }
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn owned((name, value): (&String, &Value)) -> (String, Value) {
    (name.clone(), value.clone())
}

/// A token is stored as its text, or as an object with flags.
fn text_of(token: &Value) -> &str {
    token.as_str().or(token["content"].as_str()).unwrap_or_default()
}

fn added_token(token: &Value, is_special: bool) -> AddedToken {
    AddedToken::from(text_of(token), is_special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .normalized(token["normalized"].as_bool().unwrap_or(!is_special))
}
