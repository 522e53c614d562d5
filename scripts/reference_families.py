"""Makes tests/fixtures/pytorch/families: a small model of each family as transformers saves it, and what it computes.

The shapes are awkward on purpose, and each window or short context is shorter than the longer prompt.
"""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

VOCABULARY, NEW_TOKENS, PADDING = 275, 12, 2
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 14,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "pad_token_id": PADDING,
    "eos_token_id": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 300.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.1, 3.0, 9.0],
    "rope_theta": 90.0,
}
SLIDING = ["sliding_attention", "full_attention"]
GEMMA = {
    "head_dim": 10,
    "query_pre_attn_scalar": 7,
    "sliding_window": 9,
    "layer_types": SLIDING,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    },
}
GEMMA4 = {"head_dim": 6, "global_head_dim": 12, "sliding_window": 9, "final_logit_softcapping": 2.5}
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 5, "layer_types": [*SLIDING, "sliding_attention", *SLIDING]}
GEMMA4_SMALL |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4_MIXTURE = GEMMA4 | {"layer_types": SLIDING, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA4_MIXTURE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
GEMMA4_MIXTURE |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 6}
HYBRID = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
}
MIXED_HYBRID = HYBRID | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MIXED_HYBRID |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 5}
MIXED_HYBRID |= {"shared_expert_intermediate_size": 7}
# Each fixture's model type, and what its config has besides the shape.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3_text", GEMMA),
    "gemma4": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", GEMMA4_MIXTURE),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 14, "tie_word_embeddings": False}),
    "phi3": (
        "phi3",
        {
            "original_max_position_embeddings": 60,
            "sliding_window": 50,
            "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.5},
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11}),
    "olmo2": ("olmo2", {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}),
    "qwen2-yarn": (
        "qwen2",
        {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 6, "head_dim": 10},
    ),
    "granite-moe": (
        "granitemoe",
        {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 8, "attention_multiplier": 0.2}
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 0.8},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", MIXED_HYBRID),
    "gpt-oss": (
        "gpt_oss",
        {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 6, "sliding_window": 8, "intermediate_size": 6}
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 2.5, "tie_word_embeddings": False}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen3.5-moe-vision": ("qwen3_5_moe", MIXED_HYBRID),
    "gemma3-vision": ("gemma3", GEMMA),
    "gemma4-unified-vision": ("gemma4_unified", GEMMA4 | {"layer_types": SLIDING, "attention_k_eq_v": True}),
    "qwen3.5-vision": ("qwen3_5", HYBRID),
}
TOWERS: dict[str, dict[str, Any]] = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4, "patch_size": 2},
    "qwen3_5": {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 24, "num_position_embeddings": 4},
}
TOWERS["gemma4_unified"] = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
TOWERS["qwen3_5_moe"] = TOWERS["qwen3_5"]


def build(model_type: str, options: dict[str, Any]) -> Any:
    if model_type not in TOWERS:
        config = transformers.AutoConfig.for_model(model_type, **SHAPE | copy.deepcopy(options))
        return transformers.AutoModelForCausalLM.from_config(config, **PLAIN)
    tower = {"hidden_size": 8, "intermediate_size": 8, **TOWERS[model_type]}
    parts = {"text_config": SHAPE | copy.deepcopy(options), "vision_config": tower, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(model_type, **parts)
    return transformers.AutoModelForImageTextToText.from_config(config, **PLAIN)


def greedy(model: Any, prompt: list[int]) -> list[int]:
    """With no cache, and no stop token."""
    ids = list(prompt)
    for _ in range(NEW_TOKENS):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def log_probs(model: Any, prompt: list[int], completion: list[int]) -> torch.Tensor:
    logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def gradient_digests(model: Any) -> dict[str, list[float]]:
    """Each gradient's norm and its product with a wave, by the name under which its parameter is stored."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for buffer in model.buffers():
        buffer.zero_()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        stored = {name: each.double().view(-1) for name, each in load_file(f"{folder}/model.safetensors").items()}
    waves = {name: each @ torch.arange(len(each)).double().cos() for name, each in stored.items()}
    return {name: [float(each.norm()), float(waves[name])] for name, each in stored.items() if each.any()}


def balancing_digests(model: Any, ids: list[int]) -> dict[str, list[float]]:
    """Of the routers' balancing loss alone."""
    model = copy.deepcopy(model)
    model.zero_grad()
    model(torch.tensor([ids]), use_cache=False, output_router_logits=True).aux_loss.backward()
    return gradient_digests(model)


def randomize(model: Any) -> None:
    for key, parameter in model.named_parameters():
        # Values that bf16 holds exactly, with no norm of 1 to hide a mistake. Slow decay makes old tokens count.
        usual = float(parameter.detach().mean()) if "norm" in key else -3.0 * ("A_log" in key)
        parameter.data = (torch.randn_like(parameter) * (0.12 if "embed" in key else 0.4) + usual).bfloat16().float()
        # With all of so few gates shut, the norm that follows them would magnify mere rounding.
        if "per_layer_input_gate" in key:
            parameter.data /= 8
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.copy_((0.5 + torch.rand(1)).bfloat16())


def make_one(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    model = build(*FAMILIES[name]).eval()
    randomize(model)
    copy.deepcopy(model).to(torch.bfloat16).save_pretrained(folder)

    def ids(count: int) -> list[int]:
        return list(torch.randint(3, VOCABULARY, (count,)).tolist())

    groups = [(ids(75), [ids(1), ids(3), ids(70)]), (ids(2), [ids(17)])]
    # Its row of the embedding gets a gradient only as a row of the output layer.
    groups[0][0][70] = groups[1][1][0][5] = PADDING
    chosen = torch.cat([log_probs(model, prompt, one) for prompt, completions in groups for one in completions])
    (chosen * torch.arange(len(chosen)).cos()).sum().backward()
    expected = {"groups": groups, "greedy": [greedy(model, prompt) for prompt, _ in groups]}
    figures: dict[str, Any] = {"log_probs": [round(each, 6) for each in chosen.tolist()]}
    if name in ("gpt-oss", "qwen3.5-moe"):
        figures["balancing"] = balancing_digests(model, groups[1][0] + groups[1][1][0][:-1])
    figures["gradients"] = gradient_digests(model)
    (folder / "expected.json").write_text(json.dumps(expected | figures))


def make(folder: Path) -> None:
    shutil.rmtree(folder / "families", ignore_errors=True)
    for name in FAMILIES:
        make_one(name, folder / "families" / name)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
