"""Writes questions that only their images answer: `python3 examples/colours/rows.py FOLDER`.

Each image has a square of one colour, of any size and anywhere on a noisy ground. The question never changes.
`shuffled.jsonl` has the rows of `test.jsonl`, each with another row's image.
"""

import json
import random
import struct
import sys
from pathlib import Path

SIDE = 32
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 200, 60),
    "blue": (40, 70, 230),
    "yellow": (235, 220, 50),
    "purple": (170, 50, 200),
    "white": (235, 235, 235),
}


def draw(colour: tuple[int, int, int]) -> bytes:
    """As a BMP file, which takes no library to write."""
    size = random.randint(10, 18)
    left, top = random.randint(0, SIDE - size), random.randint(0, SIDE - size)
    pixels = bytearray()
    for y in range(SIDE):
        for x in range(SIDE):
            is_inside = left <= x < left + size and top <= y < top + size
            pixels += bytes(value + random.randint(-20, 20) for value in (colour[::-1] if is_inside else (90, 90, 90)))
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, SIDE, SIDE, 1, 24) + pixels


def write(path: Path, images: list[str], answers: list[str]) -> None:
    rows = (
        {"question": "What colour is the square?", "image": i, "answer": a}
        for i, a in zip(images, answers, strict=True)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    random.seed(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    answers = random.choices(list(COLOURS), k=1300)
    images = [f"images/{index}.bmp" for index in range(len(answers))]
    for image, answer in zip(images, answers, strict=True):
        (folder / image).write_bytes(draw(COLOURS[answer]))
    write(folder / "train.jsonl", images[:1000], answers[:1000])
    write(folder / "test.jsonl", images[1000:], answers[1000:])
    write(folder / "shuffled.jsonl", random.sample(images[1000:], 300), answers[1000:])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
