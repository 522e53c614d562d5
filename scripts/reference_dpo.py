"""Makes tests/fixtures/pytorch/dpo.json: three steps of TRL's `DPOTrainer` on the small Qwen2, for each layout.

Adam's epsilon is so large that a weight's change follows its gradient's size, and not only its sign.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

PAIRS = [
    ("Name a fruit.", " An apple.", " A brick, I think."),
    ("Count to three.", " One, two, three.", " One, two."),
    ("Say yes.", " Yes", " Yes and no"),
    ("What is 12 + 30?", " 42", " 41"),
]


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content.strip()}]


def layouts() -> dict[str, list[dict[str, Any]]]:
    chats = [(turn("user", asked), turn("assistant", good), turn("assistant", bad)) for asked, good, bad in PAIRS]
    return {
        "text": [{"prompt": asked, "chosen": good, "rejected": bad} for asked, good, bad in PAIRS],
        "chat": [{"prompt": asked, "chosen": good, "rejected": bad} for asked, good, bad in chats],
        "whole": [{"chosen": asked + good, "rejected": asked + bad} for asked, good, bad in chats],
    }


def train(model: Path, rows: list[dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            beta=0.3,
            max_steps=3,
            per_device_train_batch_size=len(rows),
            learning_rate=0.05,
            adam_epsilon=1.0,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = DPOTrainer(str(model), args=settings, train_dataset=Dataset.from_list(rows))
        before = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
        trainer.train()
    changes = {
        name: (each.detach() - before[name]).double().view(-1) for name, each in trainer.model.named_parameters()
    }
    waves = {name: float(each @ torch.arange(len(each)).double().cos()) for name, each in changes.items()}
    figures = {key: [float(step[key]) for step in trainer.state.log_history[:3]] for key in ("loss", "grad_norm")}
    return {"rows": rows, **figures, "changes": {name: [float(changes[name].norm()), waves[name]] for name in changes}}


def make(folder: Path) -> None:
    (folder / "dpo.json").write_text(
        json.dumps({name: train(folder / "qwen2", rows) for name, rows in layouts().items()})
    )


if __name__ == "__main__":
    make(Path(sys.argv[1]))
