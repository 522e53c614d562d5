"""Makes tests/fixtures/pytorch: small models, and what PyTorch and transformers compute for them.

Needs torch, torchvision, transformers 5, peft and trl. Nothing here uses Stagger, so the answers are independent of it.
"""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import accelerate
import torch
import transformers
import trl
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import reference_dpo
import reference_encoded
import reference_families
import reference_steps
import reference_vision
from fixtures import adapters, chats, episodes, files
from reference_steps import TEMPERATURE

FOLDER = Path(__file__).resolve().parent.parent / "tests/fixtures/pytorch"
TEMPLATE = """{{ bos_token or '' }}
{%- if messages[0].role != 'system' %}<start>system
Be brief.<end>
{% endif %}
{% for message in messages %}
    {% if message['role'] not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('unknown role ' ~ message.role) }}
    {% endif %}
<start>{{ message.role.upper() }} {{ loop.index }}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content.split('</think>')[-1].lstrip() }}{% endgeneration %}
    {% else %}
{{ message.content | trim }}
    {%- endif %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and tools is none %}
<start>ASSISTANT
{% endif %}
"""
CHATS = [
    [{"role": "user", "content": " What is <b>2</b> & 2? é "}],
    [
        {"role": "system", "content": "Count."},
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "<think>hm</think> two"},
        {"role": "user", "content": "three"},
    ],
]
TEXT = "the sum of the numbers"
# The models have 64 more rows than the tokenizer has ids.
SHAPE = {
    "vocab_size": 336,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 1,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "head_dim": 8,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3},
    },
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"head_dim": 10, "rms_norm_eps": 1e-3},
}

TRL_DEFAULTS: dict[str, Any] = {
    "loss_type": "dapo",
    "epsilon_low": 0.2,
    "epsilon_high": 0.2,
    "beta": 0.0,
    "importance_sampling_level": "token",
    "use_vllm": True,
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_clip_min": None,
    "vllm_importance_sampling_clip_max": 2.0,
    "max_completion_length": 256,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "current_gradient_accumulation_steps": 1,
    "aux_loss_enabled": False,
    "_entropy_bonus_enabled": False,
}
TRL_CASES: list[tuple[str, dict[str, Any]]] = [
    ("tis = 'none'", {"use_vllm": False}),
    ("tis = 'token'", {"vllm_importance_sampling_clip_max": 1e9}),
    ("tis = 'seq'", {"vllm_importance_sampling_mode": "sequence_truncate", "vllm_importance_sampling_clip_max": 1e9}),
    ("tis = 'seq-tis'", {"vllm_importance_sampling_mode": "sequence_truncate"}),
    ("loss.tis_mask = true", {"vllm_importance_sampling_mode": "token_mask"}),
    ("tis = 'seq-tis'\nloss.tis_mask = true", {"vllm_importance_sampling_mode": "sequence_mask"}),
    ("recipe = 'grpo'", {"loss_type": "grpo", "beta": 0.04}),
    ("recipe = 'dr-grpo'", {"loss_type": "dr_grpo"}),
    ("recipe = 'dapo'", {"epsilon_high": 0.28}),
    (
        "recipe = 'gspo'",
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
    ),
    ("recipe = 'cispo'\nloss.clip_high = 0.3", {"loss_type": "cispo", "epsilon_high": 1.3}),
]


def make_tokenizer(bos: bool) -> Any:
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    special = ["<bos>", "<end>", "<start>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=272, special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator([TEXT], trainer)
    if bos:
        inner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    tokens = {"eos_token": "<end>", "pad_token": "<end>", "bos_token": "<bos>" if bos else None}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **tokens)


def as_version_4(folder: Path) -> None:
    """Moves the RoPE settings and the chat template to where transformers 4 keeps them."""
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": TEMPLATE}, indent=2))
    (folder / "chat_template.jinja").unlink()


def log_probs(model: Any, prompt: list[int], completion: list[int]) -> torch.Tensor:
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / TEMPERATURE, -1)[range(len(completion)), completion]


def ids(count: int) -> list[int]:
    return list(torch.randint(336, (count,)).tolist())


def make_family(name: str) -> Any:
    config = transformers.AutoConfig.for_model(name, **SHAPE, **FAMILIES[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        # Values that bf16 holds exactly, with no bias of 0 or norm of 1 to hide a mistake.
        parameter.data = (torch.randn_like(parameter) * 0.25 + ("norm" in key)).bfloat16().float()
    model.generation_config.eos_token_id = [1, 2]
    folder, tokenizer = FOLDER / name, make_tokenizer(bos=name == "llama")
    stored = copy.deepcopy(model).to(torch.bfloat16)
    stored.save_pretrained(folder, max_shard_size="20KB" if name == "llama" else "1GB")
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str())
    if name == "llama":
        as_version_4(folder)

    groups = [(ids(40), [ids(1), ids(3), ids(37)]), (ids(1), [ids(17)])]
    chosen = torch.cat([log_probs(model, prompt, one) for prompt, completions in groups for one in completions])
    upstream = torch.randn_like(chosen)
    chosen.backward(upstream)
    tensors = {key: parameter.grad for key, parameter in model.named_parameters()}
    logits = model(torch.tensor([groups[0][0] + groups[0][1][2]])).logits[0, 39:47]
    save_file({**tensors, "upstream": upstream, "log_probs": chosen, "logits": logits}, FOLDER / f"{name}.safetensors")
    rendered = [[chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]] for chat in CHATS]
    expected = {"groups": groups, "chats": rendered, "text": [TEXT, tokenizer(TEXT)["input_ids"]]}
    (FOLDER / f"{name}.json").write_text(json.dumps(expected))
    model.zero_grad()
    return model


def make_batch(start: Any) -> None:
    """Four groups, drawn by a sampler that differs from the model."""
    groups = []
    for rewards in [[1.0, 0.0, 0.0, 0.5], [0.35] * 4, [0.0, 1.0, 1.0, 1.0], [2.0, -1.0, 0.0, 0.0]]:
        prompt, samples = ids(9), []
        for reward, length in zip(rewards, [1, 3, 17, 64], strict=True):
            tokens = ids(length)
            drawn = log_probs(start, prompt, tokens).detach() + 0.8 * torch.randn(length) / length**0.5
            samples.append({"tokens": tokens, "logprobs": drawn.tolist(), "reward": reward})
        groups.append((prompt, samples))
    (FOLDER / "batch.json").write_text(json.dumps(groups))


def make_objective() -> None:
    """TRL's own loss on one batch of log-probabilities, for each loss that Stagger shares with it."""
    lengths, advantages = [1, 3, 17, 8], torch.tensor([1.5, -0.7, 0.4, -1.0])
    old = -1 - torch.rand(29)
    policy, sampler, reference = (old + 0.35 * torch.randn(29) for _ in range(3))
    policy.requires_grad_()

    def padded(values: torch.Tensor) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(values.split(lengths)), batch_first=True)

    mask, cases = padded(torch.ones(29)), []
    batch = {"prompt_ids": mask, "prompt_mask": mask, "completion_ids": mask, "completion_mask": mask}
    batch |= {"advantages": advantages, "num_items_in_batch": mask.sum(), "old_per_token_logps": padded(old)}
    batch |= {"sampling_per_token_logps": padded(sampler), "ref_per_token_logps": padded(reference)}
    for settings, theirs in TRL_CASES:
        trainer = MagicMock(**(TRL_DEFAULTS | theirs))
        trainer.args = SimpleNamespace(use_bias_correction_kl=False, delta=None, steps_per_generation=1)
        trainer.accelerator = accelerate.Accelerator(cpu=True)
        trainer._get_per_token_logps_and_entropies.return_value = padded(policy), mask, None
        loss = trl.GRPOTrainer._compute_loss(trainer, None, batch)
        gradient = torch.autograd.grad(loss, policy)[0].tolist()
        cases.append({"settings": settings, "loss": loss.item(), "gradient": gradient})
    given = {"policy": policy, "old": old, "sampler": sampler, "reference": reference}
    given["advantage"] = advantages.repeat_interleave(torch.tensor(lengths))
    given["sequence"] = torch.repeat_interleave(torch.tensor(lengths))
    (FOLDER / "objective.json").write_text(json.dumps({**{k: v.tolist() for k, v in given.items()}, "cases": cases}))


def make_adamw() -> None:
    weights, gradients = torch.nn.Parameter(torch.randn(19)), torch.randn(10, 19) * torch.rand(10, 1) * 0.5
    optimizer = torch.optim.AdamW([weights], lr=0.01, betas=(0.8, 0.95), weight_decay=0.1, foreach=False)
    history = [weights.tolist()]
    for gradient in gradients:
        weights.grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_([weights], 1.0)
        optimizer.step()
        history.append(weights.tolist())
    (FOLDER / "adamw.json").write_text(json.dumps({"gradients": gradients.tolist(), "weights": history}))


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.manual_seed(0)
    made = {name: make_family(name) for name in FAMILIES}
    make_batch(made["qwen2"])
    make_objective()
    make_adamw()
    reference_steps.make(FOLDER)
    chats.make(FOLDER)
    files.make(FOLDER)
    episodes.make(FOLDER)
    reference_families.make(FOLDER)
    reference_encoded.make(FOLDER)
    reference_vision.make(FOLDER)
    reference_dpo.make(FOLDER)
    adapters.make(FOLDER)


if __name__ == "__main__":
    main()
