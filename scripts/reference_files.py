"""Fixtures of other libraries' own files: tables as pyarrow and datasets save them, and an adapter as PEFT does."""

import json
from pathlib import Path

import datasets
import peft
import pyarrow.feather
import pyarrow.parquet
import torch
import transformers

PLAIN = {"prompt": ['a, "b"', "é\n2"], "answer": ["1.5", "007"]}


def make_tables(folder: Path) -> None:
    plain = pyarrow.table(PLAIN)
    binary = plain.cast(pyarrow.schema(dict.fromkeys(PLAIN, pyarrow.binary())))
    pyarrow.parquet.write_table(binary, folder / "binary.parquet")
    pyarrow.feather.write_feather(binary, folder / "binary.feather", compression="lz4")
    splits = {"train": PLAIN, "test": {"prompt": ["unseen"], "answer": ["0"]}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()})
    saved.save_to_disk(folder / "saved")

    # The first tool has no `port`, and a table gives it one all the same.
    tools = [[{"name": "now"}, {"name": "tide", "port": "Avon"}]]
    messages = pyarrow.array([json.dumps({"role": "user", "content": "Sum?"})], pyarrow.json_())
    typed = pyarrow.table(
        {"messages": pyarrow.ListArray.from_arrays([0, 1], messages), "answer": ["3"], "tools": tools}
    )
    pyarrow.parquet.write_table(typed, folder / "json.parquet")
    pyarrow.feather.write_feather(typed, folder / "json.feather", compression="zstd")


def make_adapter(base: Path, folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(
        r=2,
        rank_pattern={"v_proj": 3},
        use_rslora=True,
        target_modules=["q_proj", "v_proj", "down_proj"],
        init_lora_weights=False,
    )
    adapted, prompt = peft.get_peft_model(model, config), [7, 8, 9]
    adapted.peft_config["default"].base_model_name_or_path = "base"
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    with torch.no_grad():
        logits = adapted(torch.tensor([prompt])).logits[0, -1]
    (folder / "expected.json").write_text(json.dumps({"prompt": prompt, "logits": logits.tolist()}))


def make(fixtures: Path) -> None:
    torch.manual_seed(0)
    (fixtures / "tables").mkdir(exist_ok=True)
    make_tables(fixtures / "tables")
    make_adapter(fixtures / "qwen2", fixtures / "adapter")
