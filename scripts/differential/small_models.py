"""Random small models of every family, whose configs have keys left out, and in older and newer places."""

import json
import subprocess
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from differential.outcome import Outcome

Config = dict[str, Any]

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TOKENS = ["<pad>", "<end>", *LETTERS]
END, NEW_TOKENS, TOLERANCE = 1, 6, 2e-3
SCORERS_AT_ONCE = 50
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma3_text": "Gemma3",
    "phi3": "Phi3",
    "smollm3": "SmolLM3",
    "olmo2": "Olmo2",
    "qwen3_moe": "Qwen3Moe",
    "granitemoe": "GraniteMoe",
    "qwen3_5_text": "Qwen3_5",
}
TOWERS: dict[str, Config] = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4, "patch_size": 2},
    "qwen3_5": {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 8, "num_position_embeddings": 4},
}


class Refused(Exception):
    """Stagger stopped with this message, before any work."""


class Differs(Exception):
    pass


@dataclass
class Scorer:
    """A classifier, and the library's score of each row. `launch` takes many at once, but one causal model."""

    seed: int
    folder: Path
    expected: list[float]
    refusals: list[str]


def quiet() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def some(rng: Random, share: float = 0.5, **choices: list[Any]) -> Config:
    """Each key is left out, or has one of its values."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < share}


def scaling(rng: Random, kind: str, width: int) -> Config:
    original = some(rng, 0.7, original_max_position_embeddings=[8, 16, 32])
    if kind == "llama3":
        return {"factor": 8, "low_freq_factor": 1.0, "high_freq_factor": rng.choice([2, 4.0])} | original
    if kind == "yarn":
        ramp = some(rng, 0.3, beta_fast=[4, None], beta_slow=[0.5, 0], truncate=[True, False])
        gain = some(rng, 0.3, attention_factor=[1.3, None], mscale=[0.7, 0], mscale_all_dim=[1.2])
        return {"factor": rng.choice([4, 2.5, 1.0])} | original | ramp | gain
    if kind == "longrope":
        factors = {key: [rng.uniform(1, 5) for _ in range(width // 2)] for key in ("short_factor", "long_factor")}
        return factors | original | some(rng, 0.3, factor=[3.0], attention_factor=[1.2])
    return {} if kind == "default" else {"factor": rng.choice([2, 3.5])}


def rope(rng: Random, family: str, head: int) -> Config:
    kinds = ["default", "default", "linear", "llama3", "yarn", "yarn", "longrope"]
    kind = rng.choice(["default", "longrope"] if family == "phi3" else kinds)
    share = some(rng, partial_rotary_factor=[0.5, 1.0]) if family in ("phi3", "qwen3_5_text") else {}
    width = int(head * share.get("partial_rotary_factor", 0.25 if family == "qwen3_5_text" else 1))
    own = scaling(rng, kind, width)
    theta = some(rng, 0.8, rope_theta=[50, 300.0, 1e6])
    top = some(rng, 0.4, original_max_position_embeddings=[12, 24])
    name = rng.choice([kind, "su", "yarn"]) if (family, kind) == ("phi3", "longrope") else kind
    if family == "gemma3_text":
        if rng.random() < 0.5:
            local = some(rng, rope_local_base_freq=[20.0])
            return top | theta | local | {"rope_scaling": own | {"rope_type": kind} if own else None}
        sliding = {"rope_type": "default"} | some(rng, rope_theta=[20.0])
        full = own | theta | {"rope_type": kind}
        return top | {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}
    own |= dict.fromkeys(rng.choice([["type"], ["rope_type"], ["type", "rope_type"]]), name)
    forms: list[Config] = [
        {"rope_scaling": None if kind == "default" else own} | theta | share,
        {"rope_parameters": own | theta | share},
        {"rope_parameters": own} | theta | share,
        {"rope_parameters": own | theta | share, "rope_theta": 77.0, "rope_scaling": None},
        # As someone leaves it who follows a model card's advice on long contexts.
        {"rope_parameters": {"rope_type": "default"} | theta, "rope_scaling": own} | share,
    ]
    return top | rng.choices(forms, [4, 4, 2, 1, 0.3])[0]


def particulars(rng: Random, family: str, layers: int) -> Config:
    def types(other: str) -> list[list[str]]:
        return [[rng.choice([other, "full_attention"]) for _ in range(layers)]]

    bias = some(rng, attention_bias=[True, False])
    window = some(rng, 0.8, sliding_window=[3, 9, 16, None])
    switch = window | some(rng, 0.7, use_sliding_window=[True, True, False])
    by_layer = some(rng, layer_types=types("sliding_attention")) if window.get("sliding_window") else {}
    switched = switch | (by_layer if switch.get("use_sliding_window") else {})
    qwen = switched | some(rng, 0.7, max_window_layers=[0, 1, 5])
    experts = {"num_experts_per_tok": rng.choice([1, 2, 3])}
    options: dict[str, Config] = {
        "llama": bias | some(rng, mlp_bias=[True, False], pretraining_tp=[1, 2], sliding_window=[3]),
        "mistral": window,
        "qwen2": qwen,
        "qwen3": qwen | bias,
        "gemma3_text": {"sliding_window": rng.choice([3, 9, 16])}
        | bias
        | some(rng, layer_types=types("sliding_attention"), sliding_window_pattern=[1, 2], query_pre_attn_scalar=[7])
        | some(rng, hidden_activation=["gelu_pytorch_tanh", "silu"], final_logit_softcapping=[None]),
        "phi3": window,
        "smollm3": switched
        | bias
        | some(rng, mlp_bias=[True], no_rope_layer_interval=[1, 2])
        | some(rng, no_rope_layers=[[rng.randrange(2) for _ in range(layers)]]),
        "olmo2": bias,
        "qwen3_moe": switch
        | bias
        | experts
        | {rng.choice(["num_experts", "num_local_experts"]): 4, "moe_intermediate_size": rng.choice([6, 8, 16])}
        | some(rng, norm_topk_prob=[True, False], decoder_sparse_step=[1, 2], mlp_only_layers=[[], [0]]),
        "granitemoe": bias
        | experts
        | some(rng, num_local_experts=[3, 5], embedding_multiplier=[3.0], logits_scaling=[0.8, 2.0])
        | some(rng, residual_multiplier=[0.6], attention_multiplier=[0.2]),
        "qwen3_5_text": bias
        | {"linear_num_key_heads": 2, "linear_num_value_heads": rng.choice([2, 4])}
        | {"linear_key_head_dim": 6, "linear_value_head_dim": rng.choice([4, 6])}
        | some(rng, linear_conv_kernel_dim=[2, 4], layer_types=types("linear_attention"))
        | some(rng, 0.8, full_attention_interval=[1, 2]),
    }
    return options[family]


def draw_config(rng: Random) -> Config:
    """Of a text model."""
    family = rng.choice(list(CLASSES))
    layers, heads = rng.choice([1, 2, 2, 3]), rng.choice([2, 4])
    hidden = heads * rng.choice([4, 8])
    vocabulary = len(TOKENS) + rng.choice([0, 0, 4, 36])
    config: Config = {
        "model_type": family,
        "architectures": [f"{CLASSES[family]}ForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": rng.choice([8, 14, hidden]),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": rng.choice([1, 2, heads]),
        "eos_token_id": rng.choice([END, [END]]),
        "bos_token_id": None,
    }
    if family in ("llama", "phi3", "olmo2", "granitemoe") and rng.random() < 0.3:
        del config["num_key_value_heads"]
    if family in ("qwen3", "gemma3_text", "qwen3_5_text") or (family != "phi3" and rng.random() < 0.3):
        config["head_dim"] = rng.choice([8, 16])
    # The padding token that these two take by default lies beyond a small vocabulary.
    config |= some(rng, 1 if family in ("phi3", "smollm3") else 0.6, pad_token_id=[None, 0, 0, END, 2, -1])
    config |= some(rng, 0.7, max_position_embeddings=[48, 64, 512], tie_word_embeddings=[True, False])
    config |= some(rng, 0.4, rms_norm_eps=[1e-5, 0.01], attention_dropout=[0.1], use_cache=[False])
    config |= some(rng, 0.2, hidden_act=["silu", "swish"] + ["gelu_new"] * (family != "qwen3_5_text"))
    return config | particulars(rng, family, layers) | rope(rng, family, config.get("head_dim", hidden // heads))


def with_tower(rng: Random, text: Config) -> Config:
    """Where the family has one, half of the time."""
    family = text["model_type"].removesuffix("_text")
    if family not in TOWERS or rng.random() < 0.5:
        return text
    return {
        "model_type": family,
        "architectures": [f"{CLASSES[text['model_type']]}ForConditionalGeneration"],
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, **TOWERS[family]},
        **{key: text[key] for key in ["tie_word_embeddings"] if key in text},
        **some(rng, 0.3, pad_token_id=[3]),
    }


def class_of(folder: Path) -> Any:
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def build(folder: Path, config: Config) -> Any:
    """Writes the config and a tokenizer. Returns a model with random weights, in which no norm of 1 hides a mistake."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, TOKENS)
    model = class_of(folder)._from_config(transformers.AutoConfig.from_pretrained(folder), **PLAIN)
    for name, parameter in model.named_parameters():
        usual = float(parameter.detach().mean()) if "norm" in name else -3.0 * ("A_log" in name)
        parameter.data = torch.randn_like(parameter) * 0.25 + usual
    return model.eval()


def write_tokenizer(folder: Path, tokens: list[str]) -> None:
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(TOKENS[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def load(folder: Path, kind: Any = None, **options: Any) -> Any:
    options |= {"dtype": torch.float32, "output_loading_info": True, **PLAIN}
    model, info = (kind or class_of(folder)).from_pretrained(folder, **options)
    if set(info["missing_keys"]) - {"score.weight"}:
        raise Differs(f"transformers finds no {sorted(info['missing_keys'])[:3]} in {folder}")
    return model


def write_rows(folder: Path, rng: Random) -> Path:
    """Short and long prompts, each with the padding token, and a completion for each."""
    lengths = [rng.randint(1, 6), rng.randint(7, 20), rng.randint(21, 36)]
    texts = ["a<pad>" + "".join(rng.choices(LETTERS, k=length)) for length in lengths]
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": text, "completion": "yes"}) + "\n" for text in texts))
    return rows


def ids_of(rows: Path) -> list[tuple[list[int], list[int]]]:
    def encode(text: str) -> list[int]:
        return [0 if letter == "_" else TOKENS.index(letter) for letter in text.replace("<pad>", "_")]

    return [(encode(row["prompt"]), [*encode(row["completion"]), END]) for row in map(json.loads, rows.open())]


def run(launch: Path, flags: str, **paths: object) -> list[Any]:
    named = [str(word) for name, value in paths.items() for word in (f"--{name}", value)]
    command = [str(launch), *flags.split(), "--threads", "1", "--precision", "fp32", "--json", *named]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if ended.returncode != 0:
        raise (Refused if ended.returncode == 2 else Differs)(ended.stderr.strip()[-500:])
    return [json.loads(line) for line in ended.stdout.splitlines()]


def log_probs(model: Any, prompt: list[int], completion: list[int], room: int = 0) -> Any:
    """LongRoPE's factors go by the length that a completion has `room` for."""
    ids = torch.tensor([prompt + completion + [END] * (room - len(completion))])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def expect_close(what: str, ours: Any, theirs: Any, tolerance: float = TOLERANCE) -> None:
    if not float((torch.as_tensor(ours) - torch.as_tensor(theirs)).abs().max()) <= tolerance:
        raise Differs(f"{what}: {ours}, and not {theirs}")


def compare_samples(launch: Path, folder: Path, rows: Path, *theirs: Any) -> None:
    for row in run(launch, f"generate --temperature 1 --max-new-tokens {NEW_TOKENS}", model=folder, data=rows):
        for model in theirs:
            expected = log_probs(model, row["prompt_ids"], row["completion_ids"], NEW_TOKENS).detach()
            expect_close(f"log-probabilities against {type(model).__name__}", row["logprobs"], expected)


def scores_of(theirs: Any, rows: Path) -> list[float]:
    """Padding at a text's end is not scored, and is cut off since LongRoPE would count it."""
    end = -1 if theirs.config.get_text_config().pad_token_id == END else None
    texts = [torch.tensor([(prompt + completion)[:end]]) for prompt, completion in ids_of(rows)]
    return [float(theirs(input_ids=text, use_cache=False).logits[0, 0]) for text in texts]


def compare_scores(launch: Path, scorers: list[Scorer], rows: Path) -> None:
    reward = " + ".join(f"seed{each.seed}=model:{each.folder}" for each in scorers)
    scored = run(launch, "score", reward=reward, data=rows)
    for each in scorers:
        expect_close("scores", [row["scores"][f"seed{each.seed}"] for row in scored], each.expected)


def train(launch: Path, flags: str, model: Path, rows: Path, out: Path) -> Any:
    """One step of SFT on all the rows. Returns its metrics."""
    step = "sft --single-node --steps 1 --prompts-per-step 3 --checkpoint-every 0 --set eval.every=0"
    run(launch, f"{step} {flags}", model=model, data=rows, out=out)
    return json.loads((out / "metrics.jsonl").read_text())


def outcome_of(seed: int, refusals: list[str], compare: Callable[[], None]) -> Outcome:
    """`refusals` has the words of each that is meant for this input."""
    try:
        compare()
    except Exception as error:
        meant = [words for words in refusals if isinstance(error, Refused) and words in str(error)]
        return Outcome(seed, "refused", meant[0]) if meant else Outcome(seed, "failed", repr(error))
    return Outcome(seed, "agreed")


def settle(launch: Path, scorers: list[Scorer], rows: Path) -> Iterator[Outcome]:
    """All at once or, if one of them disagrees, by halves."""
    outcome = outcome_of(scorers[0].seed, scorers[0].refusals, lambda: compare_scores(launch, scorers, rows))
    if len(scorers) == 1:
        yield outcome
    elif outcome.verdict == "agreed":
        yield from (Outcome(each.seed, "agreed") for each in scorers)
    else:
        yield from settle(launch, scorers[: len(scorers) // 2], rows)
        yield from settle(launch, scorers[len(scorers) // 2 :], rows)


def check_all(
    launch: Path, work: Path, seeds: range, check_one: Callable[[Path, Path, int, Path], Outcome | Scorer]
) -> Iterator[Outcome]:
    """`check_one` also gets the rows that all scorers score."""
    quiet()
    rows = write_rows(work, Random(0))
    waiting = []
    for seed in seeds:
        torch.manual_seed(seed)
        found = check_one(launch, work / str(seed), seed, rows)
        if isinstance(found, Outcome):
            yield found
        elif found.refusals:
            yield from settle(launch, [found], rows)
        else:
            waiting.append(found)
        if waiting and (len(waiting) == SCORERS_AT_ONCE or seed == seeds[-1]):
            yield from settle(launch, waiting, rows)
            waiting = []
