"""What transformers and TRL make of conversations under the small templates of the tests, for make_fixtures.py."""

import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

VALUES = [
    {"z": "a < b & 'c'", "é": [1, 2.0, 1e-05, 1e16, -0.5], "m": {}, "b": [True, None, []]},
    ["it's", 'say "hi"', "both ' and \"", "tab\t\\ line\n\x00\x7f\xa0\u200b😀"],
    " text ",
    1e-07,
    3,
    None,
    False,
]
TEN_TURNS = [
    {"role": role, "content": content}
    for number in range(10)
    for role, content in [("user", f"the sum of {number} and 1?"), ("assistant", f"it is {number + 1}")]
]


def assistant_only_loss(folder: Path, tokenizer: Any) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "qwen2", dtype="float32")
    with tempfile.TemporaryDirectory() as out:
        settings = trl.SFTConfig(out, assistant_only_loss=True, use_cpu=True, bf16=False, report_to=[])
        rows = datasets.Dataset.from_list([{"messages": TEN_TURNS}])
        trainer = trl.SFTTrainer(model, settings, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
        ids = trainer.train_dataset[0]["input_ids"]
        return {"messages": TEN_TURNS, "ids": ids, "loss": trainer.evaluate()["eval_loss"]}


def make(folder: Path) -> None:
    templates = folder.parent / "templates"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "qwen2")
    tokenizer.chat_template = (templates / "values.jinja").read_text()
    written = tokenizer.apply_chat_template(TEN_TURNS, tokenize=False, values=VALUES)
    tokenizer.chat_template = (templates / "marked.jinja").read_text()
    found = {"values": VALUES, "written": written, "ten_turns": assistant_only_loss(folder, tokenizer)}
    (folder / "chats.json").write_text(json.dumps(found))
