"""One file of rows, as each program saves it."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import datasets
import pyarrow as pa
from pyarrow import feather, parquet

from differential.tables.rows import Columns, Family, Row

COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@dataclass(frozen=True)
class Saver:
    family: Family
    extension: str
    # The name of its loader in `datasets`.
    loader: str
    save: Callable[[Random, Columns, list[Row], Path], object]


def sheet(lines: list[list[Any]], **dialect: Any) -> str:
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(lines)
    return out.getvalue()


def lines_of(rows: list[Row]) -> list[list[Any]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def by_csv(random: Random, _: Columns, rows: list[Row], path: Path) -> None:
    quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    saved = sheet(lines_of(rows), quoting=quoting, delimiter="\t" if path.suffix == ".tsv" else ",")
    path.write_bytes(saved.encode(random.choice(["utf-8", "utf-8-sig"])))


def by_json(random: Random, _: Columns, rows: list[Row], path: Path) -> None:
    ascii_only, end = random.random() < 0.5, random.choice(["\n", "\r\n", "\n\n"])
    saved = end.join(json.dumps(row, ensure_ascii=ascii_only) for row in rows) + random.choice(["", end])
    path.write_bytes(saved.encode(random.choice(["utf-8", "utf-8-sig"])))


def as_array(random: Random, _: Columns, rows: list[Row], path: Path) -> None:
    path.write_text(json.dumps(rows, indent=random.choice([None, 0, 2]), ensure_ascii=random.random() < 0.5))


def as_table(columns: Columns, rows: list[Row]) -> Any:
    """Without the columns that no Arrow type fits, which leave `rows` too."""
    for name in ("mixed", "uneven"):
        columns.makers.pop(name, None)
        for row in rows:
            row.pop(name, None)
    return columns.table(rows)


def by_pyarrow(random: Random, columns: Columns, rows: list[Row], path: Path) -> None:
    parquet.write_table(
        columns.table(rows),
        path,
        row_group_size=random.choice([1, 2, 1000]),
        compression=random.choice(["none", "snappy", "gzip", "zstd", "brotli", "lz4"]),
        use_dictionary=random.random() < 0.5,
        data_page_version=random.choice(["1.0", "2.0"]),
        use_compliant_nested_type=random.random() < 0.7,
        use_deprecated_int96_timestamps=random.random() < 0.1,
    )


def by_feather(random: Random, columns: Columns, rows: list[Row], path: Path) -> None:
    compression = random.choice(["uncompressed", "lz4", "zstd"])
    feather.write_feather(columns.table(rows), path, compression=compression, chunksize=random.choice([2, 1000]))


def as_stream(random: Random, columns: Columns, rows: list[Row], path: Path) -> None:
    table = columns.table(rows)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=random.choice([1, 1000]))


def frame(columns: Columns, rows: list[Row]) -> Any:
    return as_table(columns, rows).to_pandas(integer_object_nulls=True)


def data_set(columns: Columns, rows: list[Row]) -> Any:
    return datasets.Dataset(as_table(columns, rows))


def by_datasets(_: Random, columns: Columns, rows: list[Row], path: Path) -> None:
    data_set(columns, rows).to_json(path)
    # It saves ten decimals, and no infinity.
    for row, line in zip(rows, path.read_text().splitlines(), strict=True):
        row.update({"odd": json.loads(line)["odd"]} if "odd" in row else {})


SAVERS = [
    Saver("sheet", ".csv", "csv", by_csv),
    Saver("sheet", ".tsv", "csv", by_csv),
    Saver("sheet", ".csv", "csv", lambda _, own, rows, path: frame(own, rows).to_csv(path, index=False)),
    Saver("json", ".jsonl", "json", by_json),
    Saver("json", ".json", "json", by_json),
    Saver("json", ".json", "json", as_array),
    Saver("json", ".jsonl", "json", as_array),
    Saver("json", ".jsonl", "json", by_datasets),
    Saver("json", ".jsonl", "json", lambda _, own, rows, path: by_json(_, own, data_set(own, rows).to_list(), path)),
    Saver("typed", ".parquet", "parquet", by_pyarrow),
    Saver("typed", ".parquet", "parquet", by_pyarrow),
    Saver("typed", ".parquet", "parquet", lambda _, own, rows, path: data_set(own, rows).to_parquet(path)),
    Saver("typed", ".arrow", "arrow", by_feather),
    Saver("typed", ".arrow", "arrow", as_stream),
]
