"""Checkpoints' layouts against transformers: log-probabilities, scores, a step's gradient, and the export."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from differential import small_models as small
from differential.outcome import Outcome
from differential.small_models import Config, Scorer

# What a config may have that we refuse, by the words with which we must name it.
UNSUPPORTED: dict[str, Config] = {
    "`dynamic`": {"rope_parameters": None, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "`relu`": {"hidden_act": "relu", "hidden_activation": "relu"},
}
DROPPED_THETA = "`rope_scaling` stands beside `rope_parameters`"


def draw_config(rng: Random) -> tuple[Config, list[str]]:
    """With the refusals that it may meet."""
    text = small.draw_config(rng)
    refusals = [DROPPED_THETA] if text.get("rope_scaling") and "rope_theta" in text.get("rope_parameters", {}) else []
    if rng.random() < 0.01:
        refusals = [rng.choice(list(UNSUPPORTED))]
        text |= UNSUPPORTED[refusals[0]]
        refusals += ["only the activation silu"]
    config = small.with_tower(rng, text)
    if rng.random() < 0.8 and text["model_type"] != "granitemoe":
        is_alone = config is text and text["model_type"].endswith("_text")
        name = small.CLASSES[text["model_type"]] + "Text" * is_alone + "ForSequenceClassification"
        labels = 2 if rng.random() < 0.01 else 1
        config |= {"architectures": [name], "id2label": {str(label): f"L{label}" for label in range(labels)}}
        refusals += ["has 2 labels"] * (labels == 2)
    return config, refusals


def write_weights(rng: Random, model: Any, folder: Path) -> None:
    model.save_pretrained(folder / "saved", save_original_format=rng.random() < 0.7)
    tensors = load_file(folder / "saved/model.safetensors")
    shutil.rmtree(folder / "saved")
    embedding = next(name for name in tensors if "embed_tokens" in name)
    if not any("lm_head" in name or "score" in name for name in tensors):
        head = "language_model.lm_head.weight" if embedding.startswith("language_model") else "lm_head.weight"
        match rng.choice(["embedding", "embedding", "both", "head", "differing", "no prefix"]):
            case "both":
                tensors[head] = tensors[embedding].clone()
            case "head":
                tensors[head] = tensors.pop(embedding)
            case "differing":
                tensors[head] = torch.randn_like(tensors[embedding]) * 0.25
            case "no prefix":
                tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if rng.random() < 0.1:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    kind = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    wide = rng.choice(["norm", "nothing"])
    tensors = {name: tensor if wide in name else tensor.to(kind) for name, tensor in tensors.items()}

    count = rng.choice([1, 1, 2, 5])
    files = {name: f"model-{rng.randint(1, count):05}-of-{count:05}.safetensors" for name in tensors}
    if count == 1:
        files = dict.fromkeys(tensors, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})


def compare_step(launch: Path, rng: Random, folder: Path, rows: Path, theirs: Any) -> None:
    kernels = rng.choice(["fused", "portable"])
    ours = small.train(launch, f"--lr 0.01 --kernels {kernels}", folder / "model", rows, folder / "run")
    loss = -torch.cat([small.log_probs(theirs, *row) for row in small.ids_of(rows)]).mean()
    loss.backward()
    norm = float(torch.nn.utils.get_total_norm([each.grad for each in theirs.parameters() if each.grad is not None]))
    small.expect_close("the loss", ours["loss"], float(loss))
    small.expect_close("the gradient's norm", ours["grad_norm"], norm, 2e-3 * norm)
    export = folder / "run/model"
    loaded = [small.load(export), small.load(export, transformers.AutoModelForCausalLM)]
    small.compare_samples(launch, export, rows, *loaded)


def make(rng: Random, folder: Path) -> tuple[Any, list[str]]:
    """Draws until transformers takes the checkpoint."""
    for _ in range(20):
        config, refusals = draw_config(rng)
        try:
            write_weights(rng, small.build(folder, config), folder)
            theirs = small.load(folder)
            theirs(input_ids=torch.tensor([[2, 3]]), use_cache=False)
        except Exception:
            shutil.rmtree(folder)
            continue
        return theirs, refusals
    raise AssertionError("transformers takes none of the checkpoints")


def check_one(launch: Path, folder: Path, seed: int, scored: Path) -> Outcome | Scorer:
    rng = Random(seed)
    theirs, refusals = make(rng, folder / "model")
    if hasattr(theirs, "score"):
        return Scorer(seed, folder / "model", small.scores_of(theirs, scored), refusals)
    rows = small.write_rows(folder, rng)
    if rng.random() < 0.25:
        return small.outcome_of(seed, refusals, lambda: compare_step(launch, rng, folder, rows, theirs))
    return small.outcome_of(seed, refusals, lambda: small.compare_samples(launch, folder / "model", rows, theirs))


def check(launch: Path, work: Path, seeds: range) -> Iterator[Outcome]:
    return small.check_all(launch, work, seeds, check_one)
