"""Adapters against PEFT, both ways: its own are loaded here, and those of a run are loaded there."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Literal

import peft
import torch
import transformers
from safetensors.torch import load_file

from differential import small_models as small
from differential.outcome import Outcome
from differential.small_models import Config, Differs, Scorer, some

# What an adapter may have that we refuse, by the words with which we must name it.
UNSUPPORTED: dict[str, Config] = {
    "`alora_invocation_tokens`": {"alora_invocation_tokens": [2, 0]},
    "`layer_replication`": {"layer_replication": [[0, 1], [0, 1]]},
    "`kasa_config`": {"kasa_config": {}},
    "`init_lora_weights` is pissa_niter_2": {"init_lora_weights": "pissa_niter_2"},
}


# A plain one has only products, and a chained one names another plain one as its base.
Form = Literal["classifier", "causal", "plain", "chained"]
FORMS: dict[Form, int] = {"classifier": 68, "causal": 25, "plain": 4, "chained": 3}


@dataclass
class Made:
    folder: Path
    # The class of transformers that it was made over.
    kind: Any
    refusals: list[str] = field(default_factory=list)


def draw_targets(rng: Random, model: Any) -> Config:
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    leaves = sorted({name.rpartition(".")[2] for name in linear if "layers" in name})
    chosen = rng.sample(leaves, rng.randint(1, len(leaves)))
    ends = [name for name in ("embed_tokens", "lm_head") if rng.random() < 0.3]
    forms: list[Config] = [
        {"target_modules": "all-linear"} | some(rng, 0.2, exclude_modules=[["o_proj"]]),
        {"target_modules": chosen + ends},
        {"target_modules": ends or chosen},
        {"target_modules": chosen, "layers_to_transform": [0]},
        {"target_modules": rf".*\.({'|'.join(chosen + ends)})"},
    ]
    targets = rng.choices(forms, [3, 5, 1, 1, 1])[0]
    if any(".experts." in name for name, _ in model.named_parameters()) and rng.random() < 0.5:
        parameters = ["experts.gate_up_proj", "experts.down_proj", "router.weight", "mlp.gate.weight"]
        targets["target_parameters"] = rng.sample(parameters, rng.randint(1, 4))
    patterns = [*leaves, r"layers\.0\..*", r"^model\.layers\.1.*proj", "embed_tokens", "gate_up_proj", "weight"]
    for key, values in (("rank_pattern", [1, 3]), ("alpha_pattern", [1, 5, 2.5])):
        targets |= some(rng, 0.3, **{key: [{name: rng.choice(values) for name in rng.sample(patterns, 3)}]})
    return targets


def draw_options(rng: Random, model: Any) -> Config:
    options = draw_targets(rng, model) | {"r": rng.choice([1, 2, 4]), "lora_alpha": rng.choice([1, 4, 3])}
    options |= some(rng, 0.2, use_rslora=[True], use_dora=[True], ensure_weight_tying=[True], bias=["all", "lora_only"])
    options |= some(rng, 0.04, lora_bias=[True], lora_dropout=[0.1], fan_in_fan_out=[True], use_qalora=[True])
    options |= some(rng, 0.03, velora_config=[{"num_groups": 2}], monteclora_config=[{}])
    options |= some(rng, 0.25, init_lora_weights=["gaussian", "pissa", "olora", "orthogonal", "mica", "nora", False])
    copies = ["embed_tokens", "lm_head", "norm", "input_layernorm", "o_proj", "experts", "gate", "router", "conv1d"]
    options |= some(rng, 0.3, modules_to_save=[copies[:1], copies[1:2], copies[:2], *[rng.sample(copies, 2)] * 2])
    tokens = [[2, 0, 9], {"embed_tokens": [5, 2]}, {"lm_head": [3, 4]}, {"embed_tokens": [2], "lm_head": [7, 8]}]
    return options | some(rng, 0.2, trainable_token_indices=[tokens[0], *tokens])


def make_adapter(rng: Random, base: Path, folder: Path, form: Form) -> Made:
    """Its trained tensors are random."""
    is_plain = form in ("plain", "chained")
    is_classifier = form == "classifier" and "Granite" not in small.class_of(base).__name__
    causal = rng.choice([transformers.AutoModelForCausalLM, small.class_of(base)])
    made = Made(folder, transformers.AutoModelForSequenceClassification if is_classifier else causal)
    model = small.load(base, made.kind, **{"num_labels": 1} if is_classifier else {})
    added = [] if is_plain or rng.random() < 0.85 else list("0123")
    if added:
        model.resize_token_embeddings(len(small.TOKENS + added), mean_resizing=False)
    options = draw_targets(rng, model) | {"r": 2} if is_plain else draw_options(rng, model)
    if not is_plain and rng.random() < 0.015:
        made.refusals.append(rng.choice(list(UNSUPPORTED)))
        options |= UNSUPPORTED[made.refusals[0]]
    made.refusals += ["`lora_bias`"] * ("lora_bias" in options)
    has_such_places = not is_classifier or "Moe" in type(model).__name__
    if has_such_places and options.get("init_lora_weights") in ("pissa", "olora"):
        made.refusals += [f"`init_lora_weights` is not supported on {place}" for place in ("lm_head", "experts")]
    task = "SEQ_CLS" if is_classifier else rng.choice(["CAUSAL_LM", "CAUSAL_LM", None])
    config = peft.LoraConfig(task_type=task, **options)
    if not is_plain and not is_classifier and rng.random() < 0.03:
        config = peft.TrainableTokensConfig(token_indices=[2, 7])
    adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.15 * torch.randn_like(parameter)
    if not is_plain and rng.random() < 0.2:
        adapted.to(torch.bfloat16)
    adapted.save_pretrained(folder, save_embedding_layers=True if added else "auto")
    if added and not is_classifier and not model.config.tie_word_embeddings:
        names = "".join(load_file(folder / "adapter_model.safetensors"))
        made.refusals += ["holds only one of"] * ("embed_tokens" not in names or "lm_head" not in names)
    if added:
        shapes = [tensor.shape for tensor in load_file(folder / "adapter_model.safetensors").values()]
        made.refusals += ["holds none of its new rows"] * (model.get_input_embeddings().weight.shape not in shapes)
    if added or rng.random() < 0.3:
        small.write_tokenizer(folder, small.TOKENS + added)
    return made


def load_in_peft(made: Made, base: Path) -> Any:
    """`base` may be an adapter, which transformers then loads over the whole model."""
    labels = {"num_labels": 1} if made.kind is transformers.AutoModelForSequenceClassification else {}
    model = made.kind.from_pretrained(base, dtype=torch.float32, **labels, **small.PLAIN)
    if (made.folder / "tokenizer.json").exists():
        tokens = len(json.loads((made.folder / "tokenizer.json").read_text())["model"]["vocab"])
        if tokens > len(small.TOKENS):
            model.resize_token_embeddings(tokens, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, made.folder).eval()


def make(rng: Random, folder: Path) -> tuple[Made, Any]:
    """Draws until PEFT makes and loads the adapter."""
    [form] = rng.choices(list(FORMS), list(FORMS.values()))
    for _ in range(40):
        base = folder / "base"
        text = small.draw_config(rng)
        # RoPE's forms are for the checkpoints' test.
        config = small.with_tower(rng, {key: value for key, value in text.items() if not key.startswith("rope_")})
        try:
            small.build(base, config).to(rng.choice([torch.float32, torch.bfloat16])).save_pretrained(base)
            made = make_adapter(rng, base, folder / "adapter", form)
            if form == "chained":
                made.kind = transformers.AutoModelForCausalLM
                base = make_adapter(rng, base, folder / "first", "plain").folder
                file = made.folder / "adapter_config.json"
                file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(base)}))
            theirs = load_in_peft(made, base)
            theirs(input_ids=torch.tensor([[2, 3]]), use_cache=False)
        except Exception:
            shutil.rmtree(folder)
            continue
        return made, theirs
    raise AssertionError("PEFT takes none of the adapters")


def compare_ours(launch: Path, rng: Random, start: Path, rows: Path, theirs: Any) -> None:
    """A run from `start`, which `theirs` computes. PEFT and transformers must load what it trained."""
    out = rows.parent / "run"
    flags = rng.choice(["", "--set lora.alpha=3"])
    ours = small.train(launch, f"--lora-rank {rng.choice([1, 3])} --lr 0.003 {flags}", start, rows, out)
    ids = small.ids_of(rows)

    def loss(model: Any) -> float:
        return -float(torch.cat([small.log_probs(model, *row) for row in ids]).mean())

    small.expect_close("the first loss", ours["loss"], loss(theirs))
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter", dtype=torch.float32, **small.PLAIN)
    base = Path(trained.peft_config["default"].base_model_name_or_path)
    over_whole = peft.PeftModel.from_pretrained(small.load(base), out / "adapter")
    small.compare_samples(launch, out / "adapter", rows, trained, over_whole)
    if transformers.AutoTokenizer.from_pretrained(out / "adapter").convert_tokens_to_ids("a") != 2:
        raise Differs("the adapter has another tokenizer")
    # The merged model does not go through the adapter's file, and may be rounded.
    merged = small.load(out / "model")
    is_rounded = json.loads((out / "model/config.json").read_text())["dtype"] == "bfloat16"
    small.expect_close("the merged model's loss", loss(merged), loss(trained), 0.1 if is_rounded else small.TOLERANCE)
    if loss(trained) == loss(theirs):
        raise Differs("the run's adapter changes nothing")


def check_one(launch: Path, folder: Path, seed: int, scored: Path) -> Outcome | Scorer:
    rng = Random(seed)
    made, theirs = make(rng, folder)
    if made.kind is transformers.AutoModelForSequenceClassification:
        return Scorer(seed, made.folder, small.scores_of(theirs, scored), made.refusals)
    rows = small.write_rows(folder, rng)
    direction = rng.random()

    def compare() -> None:
        if direction < 0.08:
            compare_ours(launch, rng, folder / "base", rows, small.load(folder / "base"))
        elif direction < 0.28:
            compare_ours(launch, rng, made.folder, rows, theirs)
        else:
            small.compare_samples(launch, made.folder, rows, theirs)

    return small.outcome_of(seed, made.refusals, compare)


def check(launch: Path, work: Path, seeds: range) -> Iterator[Outcome]:
    return small.check_all(launch, work, seeds, check_one)
