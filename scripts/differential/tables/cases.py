"""One input: its files, how each side is told to read them, and what is known of the result."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import datasets

from differential.tables.rows import Family, Row, columns, fraction, whole
from differential.tables.savers import COMPRESSIONS, SAVERS, Saver, data_set, lines_of, sheet

TRAIN_NAMES = ["train", "training", "my_train", "train-a", "sums.train", "train2", "2024train", "train/0", "en/train/x"]
TEST_NAMES = ["test", "val", "dev_set", "my-eval", "test1", "2024test", "testing/0", "validation/x", "hard test"]
PLAIN_NAMES = ["latest", "contest", "pretrain", "part-0", "part-10", "b", "B", "é", "deep/er/x", "interval"]


@dataclass
class Case:
    seed: int
    data: str
    # The rows that were meant, before any program saved them.
    written: list[Row]
    load: Callable[[], Any]
    family: Family
    # The library reads a clean twin, since it cannot read the file itself.
    is_twin: bool = False
    # Words that our refusal must have, if we mean to refuse.
    refusal: str = ""


class Builder:
    def __init__(self, seed: int, folder: Path, saver: Saver | None = None) -> None:
        self.seed, self.folder, self.random = seed, folder, Random(seed)
        self.saver = saver or self.random.choice(SAVERS)
        self.columns = columns(self.random, self.saver.family, f"case-{seed}")

    def save(self, name: str) -> tuple[Path, list[Row]]:
        path = self.folder / (name + self.saver.extension)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = self.columns.rows(self.random, self.random.randint(2, 6))
        self.saver.save(self.random, self.columns, rows, path)
        return path, rows

    def save_alike(self, names: list[str]) -> list[Row]:
        """The library guesses types from the first file, so several get only columns that leave no doubt."""
        sure = ("prompt", "question", "problem", "messages", "completion", "case")
        if self.saver.family != "typed":
            self.columns.makers = {name: make for name, make in self.columns.makers.items() if name in sure}
            self.columns.makers["answer"] = whole
        for name in ("tools", "history", "extra_info"):
            self.columns.makers.pop(name, None)
        return [row for name in names for row in self.save(name)[1]]

    def case(self, data: object, rows: list[Row], load: Callable[[], Any] | None = None, refusal: str = "") -> Case:
        def from_files() -> Any:
            options = {"sep": "\t"} if self.saver.extension == ".tsv" else {}
            return datasets.load_dataset(self.saver.loader, data_files=str(data), split="train", **options)

        return Case(self.seed, str(data), rows, load or from_files, self.saver.family, refusal=refusal)

    def from_folder(self, rows: list[Row], split: str = "train") -> Case:
        data = f"{self.folder}{'' if split == 'train' else '::' + split}"
        return self.case(data, rows, lambda: datasets.load_dataset(str(self.folder), split=split))


def single(seed: int, folder: Path) -> Case:
    builder = Builder(seed, folder)
    return builder.case(*builder.save("rows"))


def compressed(seed: int, folder: Path) -> Case:
    builder = Builder(seed, folder, Random(seed).choice([saver for saver in SAVERS if saver.family != "typed"]))
    path, rows = builder.save("rows")
    ending = builder.random.choice(sorted(COMPRESSIONS))
    packed, is_cut = COMPRESSIONS[ending](path.read_bytes()), builder.random.random() < 0.15
    Path(f"{path}{ending}").write_bytes(packed[:-9] if is_cut else packed)
    return builder.case(f"{path}{ending}", rows, refusal="cannot read" * is_cut)


def shards(seed: int, folder: Path) -> Case:
    builder = Builder(seed, folder)
    random, count = builder.random, builder.random.randint(2, 4)
    names = [f"data/train-{index:05}-of-{count:05}" for index in range(count)]
    is_short = random.random() < 0.3
    if is_short:
        names.remove(random.choice(names))
    rows = builder.save_alike(names)
    builder.save_alike(["data/test-00000-of-00001"])
    case = builder.from_folder(rows) if random.random() < 0.5 else builder.case(folder / "data/train-*", rows)
    case.refusal = "a shard is missing" * is_short
    return case


def splits(seed: int, folder: Path) -> Case:
    builder = Builder(seed, folder)
    random = builder.random
    if random.random() < 0.3:
        names = random.sample(PLAIN_NAMES, 3)
        return builder.from_folder(builder.save_alike(sorted(names, key=lambda name: name + builder.saver.extension)))
    # The library looks at the files' names only if no folder names a split.
    by_folder = random.random() < 0.3
    train, test = (random.choice([n for n in names if ("/" in n) == by_folder]) for names in (TRAIN_NAMES, TEST_NAMES))
    rows = builder.save_alike([train])
    builder.save_alike([test])
    for name in random.sample(["_SUCCESS", ".DS_Store", "notes.md", "config.json", "dataset_info.json"], 2):
        (folder / name).write_text("{}")
    return builder.from_folder(rows)


def card(seed: int, folder: Path) -> Case:
    builder = Builder(seed, folder)
    rows = {"train": builder.save_alike(["z", "more/a", "more/b"]), "test": builder.save_alike(["train"])}
    ending, split = builder.saver.extension, builder.random.choice(["train", "test"])
    files = [{"split": "train", "path": [f"z{ending}", "more/*"]}, {"split": "test", "path": f"train{ending}"}]
    configs = json.dumps([{"config_name": "default", "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    return builder.from_folder(rows[split], split)


def saved_to_disk(seed: int, folder: Path) -> Case:
    builder = Builder(seed, folder, SAVERS[-1])
    rows, unseen = (builder.columns.rows(builder.random, count) for count in (5, 2))
    both = datasets.DatasetDict(train=data_set(builder.columns, rows), test=data_set(builder.columns, unseen))
    both.save_to_disk(folder, num_shards={"train": builder.random.randint(1, 3), "test": 1})
    return builder.case(folder, rows, lambda: datasets.load_from_disk(folder)["train"])


def from_a_spreadsheet(seed: int, folder: Path) -> Case:
    """The library reads the clean file, and we read it as a person leaves it."""
    builder = Builder(seed, folder, SAVERS[0])
    random, makers = builder.random, builder.columns.makers
    makers["answer"] = random.choice([whole, fraction])
    clean, rows = builder.save("clean")
    header, *lines = lines_of(rows)
    at, separator, refusal = header.index("answer"), random.choice(",;\t"), ""

    def line(answer: object, first: str = "") -> list[object]:
        cells: list[object] = [answer if index == at else "" for index in range(len(header))]
        cells[1 if at == 0 else 0] = first
        return cells

    fault = random.randrange(16)
    if fault > 10:
        lines.append(line(round(sum(row["answer"] for row in rows), 2), random.choice(["Total", "TOTAL:", "Sum"])))
    if separator == ";":
        for cells in lines:
            cells[at] = str(cells[at]).replace(".", ",")
    if fault == 0:
        lines[0][at], refusal = random.choice(["#DIV/0!", "#N/A", "#WERT!", "Err:502"]), "error value"
    elif fault == 1:
        lines[0][at], refusal = random.choice(["(7)", "7-", "(1200)"]), "may mean minus"
    elif fault == 2:
        lines, refusal = [line(random.choice(["kg", "[m]", "-"])), *lines], "row of units"
    elif fault == 3:
        lines, refusal = [*lines, line(987654, "Total")], "totals row"
    elif fault == 4 and makers["answer"] is whole:
        lines[0][at], separator, refusal = "1.200", ";", "thousands or decimals"
    if random.random() < 0.2:
        lines.insert(1, random.choice([header, [], [""] * len(header)]))
    above: list[list[Any]] = random.choice([[], [], [["Sums, week 3"], []], [["# Exported today"]]])
    saved = sheet([*above, header, *lines], delimiter=separator)
    (folder / "saved.csv").write_bytes(saved.encode(random.choice(["utf-8", "utf-8-sig", "utf-16"])))
    return Case(
        seed, str(folder / "saved.csv"), rows, builder.case(clean, rows).load, "sheet", is_twin=True, refusal=refusal
    )


KINDS = [*[single] * 9, compressed, shards, splits, splits, card, saved_to_disk, *[from_a_spreadsheet] * 3]


def generate(seed: int, work: Path) -> Case:
    folder = work / f"case-{seed}"
    folder.mkdir()
    return KINDS[seed % len(KINDS)](seed, folder)
