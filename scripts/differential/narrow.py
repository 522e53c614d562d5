"""Small tokenizers of each real kind, and a model of one narrow block to carry them."""

import functools
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy
import safetensors.numpy
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

WIDTH = 8
SMALL = ["--single-node", "--threads", "1", "--set", "eval.every=0", "--set", "prompts.max_tokens=30000"]
# For merges that span white space and digits, where the kinds differ.
CORPUS = ['the user and the assistant\n\n1.  2019  tide is low.\n\n  The tool\'s {"name": 12, "port"}\n'] * 9


@functools.cache
def stored_tokenizer(kind: str) -> str:
    """The text of a tokenizer.json with no added tokens."""
    if kind in ("gpt2", "digits", "qwen"):
        tokenizer = Tokenizer(models.BPE())
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "qwen")
        first = {
            "gpt2": [],
            "digits": [pre_tokenizers.Digits(individual_digits=True)],
            "qwen": [pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")],
        }[kind]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, bytewise])
        tokenizer.normalizer = normalizers.NFC() if kind == "qwen" else None
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        return str(tokenizer.to_str())

    tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    spaces = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False) if kind == "llama" else None
    older = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    tokenizer.normalizer = {"llama": None, "older llama": older, "gemma": spaces}[kind]
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    stored = json.loads(tokenizer.to_str())
    vocabulary = stored["model"]["vocab"]
    vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
    return json.dumps(stored)


def write_model(folder: Path, vocabulary: int, **config: Any) -> None:
    square = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    square += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (vocabulary, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.0.{name}": (WIDTH, WIDTH) for name in square}
    shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ["input", "post_attention"]}
    draw = numpy.random.default_rng(0)
    weights = {f"model.{name}.weight": draw.random(shape, dtype="float32") for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    size = {"vocab_size": vocabulary, "max_position_embeddings": 32768, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **shape, **size, **config}))


class DryRuns:
    """One `launch` that answers for many commands."""

    def __init__(self, launch: Path) -> None:
        self.launch = launch
        self.process = subprocess.Popen([launch, "dry-runs"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, *arguments: str | Path) -> tuple[Any, str]:
        """The first row as the model will see it, or else the refusal."""
        assert self.process.stdin and self.process.stdout
        print(json.dumps([*map(str, arguments), *SMALL]), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        return answer.get("first_prompt"), answer.get("refusal", "")
