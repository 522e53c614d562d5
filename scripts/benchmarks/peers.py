"""The other side of each benchmark: TRL, llama.cpp, and what this machine's hardware allows.

Run as a program, it trains with TRL in a process of its own, so that its peak memory is its own.
"""

import json
import os
import re
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.runner import run

LLAMA_CPP = "0.3.38"
# With these, glibc keeps freed tensors instead of mapping each afresh, which is TRL's fastest set-up on a CPU.
TRL_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
CAP_VARIABLES = ["ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"]
# For each cap that the peers can be held to: those variables' values, and the extensions that llama.cpp is built with.
CAPS = {
    "avx2": ("avx2 AVX2 AVX2", "AVX AVX2 FMA F16C BMI2"),
    "avx512": ("avx512 AVX512_CORE AVX512", "AVX AVX2 FMA F16C BMI2 AVX512"),
    "avx512-bf16": ("avx512 AVX512_CORE_BF16 AVX512_E3", "AVX AVX2 FMA F16C BMI2 AVX512 AVX512_BF16"),
}


def hold_to(instructions: str) -> None:
    """Caps PyTorch, here and in children, as STAGGER_MAX_ISA caps Stagger. Call it before torch is imported."""
    os.environ.update(zip(CAP_VARIABLES, CAPS[instructions][0].split(), strict=True))


def has_arm_bf16() -> bool:
    import torch

    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def limits(has_bf16: bool) -> dict[str, float]:
    """The best of several tries at large matrix products, in any precision, and at reading memory."""
    import torch

    def fastest(work: Callable[..., object], *inputs: object) -> float:
        times = []
        for _ in range(8):
            start = time.perf_counter()
            work(*inputs)
            times.append(time.perf_counter() - start)
        return min(times)

    squares = [torch.randn(2048, 2048, dtype=kind) for kind in [torch.float32] + [torch.bfloat16] * has_bf16]
    product_s = min(fastest(torch.mm, square, square) for square in squares)
    return {"flop_per_s": 2 * 2048**3 / product_s, "bytes_per_s": 2**30 / fastest(torch.sum, torch.ones(2**28))}


def transformers_decode(model: Path, prompts: list[list[int]], new: int, has_bf16: bool) -> float:
    """Tokens a second after the prefill, at the best of its precisions and its ways to compute experts."""
    import torch
    import transformers

    best = 0.0
    for kind in [torch.float32] + [torch.bfloat16] * has_bf16:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=kind)
        for way in ("eager", "grouped_mm"):
            loaded.set_experts_implementation(way)
            with torch.no_grad():
                step = loaded(torch.tensor(prompts), logits_to_keep=1)
                start = time.perf_counter()
                for _ in range(new):
                    tokens = torch.multinomial(step.logits[:, -1].float().softmax(-1), 1)
                    step = loaded(tokens, past_key_values=step.past_key_values)
            best = max(best, len(prompts) * new / (time.perf_counter() - start))
    return best


def trl(model: Path, data: Path, steps: int, precision: str) -> dict[str, float]:
    result = run([sys.executable, __file__, model, data, steps, precision], TRL_ENVIRONMENT)
    return {"tokens_per_s": float(result.stdout.splitlines()[-1]), "peak_gb": result.peak_gb}


def train_with_trl(model: str, data: str, steps: str, precision: str) -> float:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def final_number(text: str) -> list[str]:
        return re.findall(r"-?[0-9]+", text.replace(",", ""))[-1:]

    def reward(completions: list[Any], answer: list[str], **_: object) -> list[float]:
        texts = [turns[-1]["content"] for turns in completions]
        return [float(final_number(text) == final_number(right)) for text, right in zip(texts, answer, strict=True)]

    rows = Dataset.from_json(data).map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]})
    logged: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model,
            reward_funcs=reward,
            train_dataset=rows,
            args=GRPOConfig(
                folder,
                use_cpu=True,
                bf16=precision == "bf16",
                model_init_kwargs={"dtype": "bfloat16" if precision == "bf16" else "float32"},
                max_steps=int(steps),
                max_completion_length=128,
                num_generations=8,
                per_device_train_batch_size=8,
                gradient_accumulation_steps=4,
                gradient_checkpointing=False,
                learning_rate=1e-6,
                beta=0.0,
                logging_steps=1,
                save_strategy="no",
                report_to=[],
            ),
        )
        log = trainer.log

        def stamp(*arguments: object) -> None:
            log(*arguments)
            if length := trainer.state.log_history[-1].get("completions/mean_length"):
                logged.append((time.perf_counter(), 32 * length))

        trainer.log = stamp
        trainer.train()
    times, tokens = zip(*logged[: int(steps)], strict=True)
    return float(sum(tokens[1:]) / (times[-1] - times[0]))


def llama_cpp(
    program: Path, model: Path, sequences: list[int], prompt: int, new: int, scratch: Path
) -> dict[int, float]:
    """Tokens a second for each batch size, at the best of its weight formats and attention kernels."""
    best = dict.fromkeys(sequences, 0.0)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    for kind in ("BF16", "F16"):
        write_gguf(model, scratch / "model.gguf", kind)
        for flash in ("on", "off"):
            flags = f"-c 16384 -t {cores} -npp {prompt} -ntg {new} -fa {flash}"
            batches = ["-npl", ",".join(map(str, sequences)), "--output-format", "jsonl"]
            result = run([program, "-m", scratch / "model.gguf", *flags.split(), *batches])
            for row in map(json.loads, re.findall(r"\{.*speed_tg.*\}", result.stdout + result.stderr)):
                best[row["pl"]] = max(best[row["pl"]], row["speed_tg"])
    return best


def build_llama_cpp(cap: str | None) -> Path:
    """Compiled for this processor or for the cap, from the copy in llama-cpp-python's source package."""
    home = Path(sys.prefix) / f"llama_cpp_python-{LLAMA_CPP}"
    build = home / (f"build-{cap}" if cap else "build")
    program = build / "bin/llama-batched-bench"
    if not program.exists():
        print("benchmark: compiling llama.cpp, once", file=sys.stderr)
        download = "-m pip download --no-deps --no-binary llama-cpp-python --dest"
        run([sys.executable, *download.split(), sys.prefix, f"llama-cpp-python=={LLAMA_CPP}"])
        with tarfile.open(f"{home}.tar.gz") as archive:
            archive.extractall(sys.prefix)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_SERVER=OFF"]
        options += [f"-DGGML_NATIVE={'OFF' if cap else 'ON'}", "-DLLAMA_BUILD_TESTS=OFF"]
        options += [f"-DGGML_{extension}=ON" for extension in CAPS[cap][1].split()] if cap else []
        run(["cmake", "-S", home / "vendor/llama.cpp", "-B", build, *options])
        run(["cmake", "--build", build, "--target", program.name, "--parallel", os.cpu_count()])
    return program


def write_gguf(model: Path, path: Path, kind: str) -> None:
    """A Llama's weights with no vocabulary, which is enough to time it."""
    import gguf
    from safetensors.torch import load_file

    config, writer = json.loads((model / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    for theirs, ours in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "vocab_size": "vocab_size",
    }.items():
        getattr(writer, f"add_{theirs}")(config[ours])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(model / "model.safetensors").items():
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), stored)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", values, raw_dtype=stored)
    for finish in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        finish()
    writer.close()


if __name__ == "__main__":
    print(train_with_trl(*sys.argv[1:]))
