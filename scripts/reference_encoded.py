"""Small checkpoints in FP8 and in MXFP4, and the logits that transformers gives once it has widened them."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from reference_families import FAMILIES, PLAIN, build

Tensors = dict[str, torch.Tensor]
BLOCK = 8


def in_fp8(name: str, weight: torch.Tensor) -> Tensors:
    if not name.endswith("_proj.weight"):
        return {name: weight}
    # Powers of two, so that bf16 holds each product exactly.
    scales = 2.0 ** torch.randint(-4, 0, [side // BLOCK for side in weight.shape])
    return {name: torch.randn(weight.shape).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def in_mxfp4(name: str, weight: torch.Tensor) -> Tensors:
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    groups = (experts, outputs, inputs // 32)
    codes = torch.randint(0, 256, (*groups, 16), dtype=torch.uint8)
    return {f"{name}_blocks": codes, f"{name}_scales": torch.randint(122, 126, groups, dtype=torch.uint8)}


def make_one(folder: Path, model: Any, encode: Callable[[str, torch.Tensor], Tensors], settings: Any) -> None:
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.config.quantization_config = settings
    model.to(torch.bfloat16).save_pretrained(folder)
    plain = load_file(folder / "model.safetensors")
    encoded = {own: value for name, weight in plain.items() for own, value in encode(name, weight).items()}
    save_file(encoded, folder / "model.safetensors", {"format": "pt"})
    widened, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **PLAIN)
    assert not info["missing_keys"], info
    logits = widened.float()(torch.tensor([[7, 8, 9]])).logits[0, -1]
    (folder / "logits.json").write_text(json.dumps([round(each, 5) for each in logits.tolist()]))


def make(fixtures: Path) -> None:
    shutil.rmtree(fixtures / "encoded", ignore_errors=True)
    torch.manual_seed(0)
    dense = build("qwen3", {"intermediate_size": 16, "head_dim": 8})
    make_one(fixtures / "encoded/fp8", dense, in_fp8, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})
    mixture = build("gpt_oss", FAMILIES["gpt-oss"][1] | {"hidden_size": 32, "intermediate_size": 64})
    make_one(fixtures / "encoded/mxfp4", mixture, in_mxfp4, {"quant_method": "mxfp4"})


if __name__ == "__main__":
    make(Path(sys.argv[1]))
