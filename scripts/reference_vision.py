"""Makes tests/fixtures/pytorch/vision, and the untrained model in examples/colours.

For both families that see: a small model with its processor, and what transformers makes of some rows of images.
"""

import copy
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
import xxhash
from PIL import Image, ImageOps
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.image_transforms import convert_to_rgb

from reference_families import GEMMA, HYBRID, PLAIN, SHAPE, gradient_digests, randomize

EXAMPLE = Path(__file__).parent.parent / "examples/colours/model"
SPECIAL = ["<pad>", "<end>", "<start>", "<open>", "<close>", "<pixels>", "<frames>"]
# As in the families' own templates, Gemma's trims each part of a message, and Qwen's writes three tokens for an image.
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content | trim }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text TRIM }}{% endif %}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
SHADES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
# A file's name stands for its image.
PROMPTS = [
    ["photo.jpg", " What is this? "],
    ["No image here."],
    ["Compare ", "clear.png", " with ", "turned.jpg", "grey.png", " now."],
    ["few.gif", " What is this? "],
]


def save_images(folder: Path) -> dict[str, str]:
    """Gives a hash of each one's pixels."""
    noise = numpy.random.default_rng(0)

    def drawn(width: int, height: int, channels: int = 3) -> Any:
        coarse = Image.fromarray(noise.integers(0, 256, (height // 2, width // 2, channels), numpy.uint8))
        return coarse.resize((width, height))

    upright = Image.Exif()
    upright[0x0112] = 6
    drawn(61, 37).save(folder / "photo.jpg")
    drawn(30, 10).save(folder / "turned.jpg", exif=upright, progressive=True)
    drawn(20, 20).convert("CMYK").save(folder / "printed.jpg")
    drawn(20, 20).convert("L").save(folder / "grey.jpg")
    drawn(14, 10, 4).save(folder / "clear.png")
    drawn(6, 4).convert("L").save(folder / "grey.png")
    drawn(40, 26).convert("P").save(folder / "few.gif")
    for name in ("lossy.webp", "plain.bmp", "plain.tiff"):
        drawn(22, 18).save(folder / name)
    pixels = {path.name: convert_to_rgb(opened(path), return_numpy=True) for path in sorted(folder.iterdir())}
    return {name: xxhash.xxh3_64_hexdigest(each.tobytes()) for name, each in pixels.items()}


def opened(path: Path) -> Any:
    """As `datasets` opens it."""
    return ImageOps.exif_transpose(Image.open(path))


def wrapped(tokenizer: Any, **named: str) -> Any:
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", extra_special_tokens=named
    )


def of_bytes() -> Any:
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def gemma() -> tuple[Any, Any]:
    tower = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SHAPE | copy.deepcopy(GEMMA) | {"pad_token_id": 0},
        vision_config=tower | {"image_size": 24, "patch_size": 3, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    return config, transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24}, **SHADES),
        wrapped(of_bytes(), boi_token="<open>", eoi_token="<close>", image_token="<pixels>"),
        TEMPLATE.replace("IMAGE", "<open>").replace("TRIM", "| trim"),
        image_seq_length=16,
    )


def qwen(tokenizer: Any, text: dict[str, Any], width: int, patch: int, pixels: tuple[int, int]) -> tuple[Any, Any]:
    tower = {"hidden_size": width, "intermediate_size": width + 2, "depth": 2, "num_heads": 2, "patch_size": patch}
    rope = {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}
    config = transformers.Qwen3_5Config(
        text_config=SHAPE | text | {"pad_token_id": 0, "rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": (SHAPE | text)["hidden_size"], "num_position_embeddings": 25},
        tie_word_embeddings=True,
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    size = {"shortest_edge": pixels[0], "longest_edge": pixels[1]}
    named = {"vision_start_token": "<open>", "vision_end_token": "<close>", "image_token": "<pixels>"}
    return config, transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=patch, size=size, **SHADES),
        wrapped(tokenizer, video_token="<frames>", **named),
        transformers.Qwen3VLVideoProcessor(),
        TEMPLATE.replace("IMAGE", "<open><pixels><close>").replace("TRIM", ""),
    )


def log_probs(model: Any, inputs: Any, completion: list[int]) -> torch.Tensor:
    """Of every token, after the prompt and after each token of the completion."""
    more = torch.tensor([completion], dtype=torch.long)
    padded = {"input_ids": more, "attention_mask": torch.ones_like(more)}
    padded |= {name: torch.zeros_like(more) for name in inputs if name.endswith("token_type_ids")}
    whole = dict(inputs) | {name: torch.cat([inputs[name], rest], 1) for name, rest in padded.items()}
    return model(**whole, use_cache=False).logits[0, inputs["input_ids"].shape[1] - 1 :].log_softmax(-1)


def make_one(config: Any, processor: Any, folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, **PLAIN).eval()
    randomize(model)
    copy.deepcopy(model).to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    groups, greedy, chosen = [], [], []
    for prompt in PROMPTS:
        files = [part for part in prompt if (folder.parent / "images" / part).is_file()]
        parts = [{"type": "image"} if part in files else {"type": "text", "text": part} for part in prompt]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        images = [[opened(folder.parent / "images" / name) for name in files]] if files else None
        inputs = processor(text=[text], images=images, return_tensors="pt")
        completions = [torch.randint(len(SPECIAL), 263, (count,)).tolist() for count in (2, 13)]
        chosen += [log_probs(model, inputs, one)[range(len(one)), one] for one in completions]
        groups.append((inputs["input_ids"][0].tolist(), completions))
        drawn: list[int] = []
        while len(drawn) < 6 and not set(drawn) & {1, 5}:
            drawn.append(int(log_probs(model, inputs, drawn)[-1].argmax()))
        greedy.append(drawn)
    every = torch.cat(chosen)
    (every * torch.arange(len(every)).cos()).sum().backward()
    gradients = {name: own for name, own in gradient_digests(model).items() if "language_model" in name}
    expected = {"groups": groups, "greedy": greedy, "log_probs": every.tolist(), "gradients": gradients}
    (folder / "expected.json").write_text(json.dumps(expected))


def make_example() -> None:
    words = [*SPECIAL, "user", "assistant", "\n", "What", " colour", " is", " the", " square", "?"]
    words += ["red", "green", "blue", "yellow", "purple", "white"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    text = HYBRID | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"vocab_size": len(words), "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config, processor = qwen(tokenizer, text, 32, 4, (64, 1024))
    config.vision_config.initializer_range = 0.1
    torch.manual_seed(0)
    shutil.rmtree(EXAMPLE, ignore_errors=True)
    transformers.AutoModelForImageTextToText.from_config(config).to(torch.bfloat16).save_pretrained(EXAMPLE)
    processor.save_pretrained(EXAMPLE)


def make(fixtures: Path) -> None:
    folder = fixtures / "vision"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "images").mkdir(parents=True)
    (folder / "pixels.json").write_text(json.dumps(save_images(folder / "images")))
    rows = []
    for prompt in PROMPTS:
        files = [part for part in prompt if (folder / "images" / part).is_file()]
        text = "".join("<image>" if part in files else part for part in prompt)
        rows.append({"prompt": [{"role": "user", "content": text}], "images": [f"images/{name}" for name in files]})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    make_one(*gemma(), folder / "gemma3")
    make_one(*qwen(of_bytes(), copy.deepcopy(HYBRID), 16, 2, (64, 400)), folder / "qwen3.5")
    make_example()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
