"""compile.py FOLDER: compiles every variant of every kernel to PTX, with no GPU. The build embeds what it writes:
a file for each variant, and `variants.json`, which lists them."""

import json
import multiprocessing
import os
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from declare import Constants, load_kernels
from offsets import narrow_products
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

KERNELS = load_kernels()
# Ampere. The driver compiles this PTX for any later GPU.
TARGET = GPUTarget("cuda", 80, 32)
# What the smallest of those allow a program.
SHARED_BYTES = 99 * 1024
POINTERS = {"Floats": "*fp32", "Bytes": "*u8", "Ints": "*i32", "Longs": "*i64", "Codes": "*i32", "Scales": "*bf16"}
TYPES = POINTERS | {"Width": "i32", "int": "i32", "float": "fp32"}
# What an aligned variant is promised: addresses in bytes, and widths in elements.
MULTIPLES = {"Activations": 16, "Floats": 16, "Codes": 16, "Scales": 16, "Width": 8}


@dataclass
class Parameter:
    name: str
    type: str
    multiple_of: int


@dataclass
class Variant:
    kernel: str
    constants: Constants
    parameters: list[Parameter]
    warps: int
    stages: int = 3
    shared_bytes: int = 0


def variants() -> list[Variant]:
    """Aligned bf16 comes first, since a launch takes the first variant that suits it."""
    found = []
    for name, kernel in KERNELS.items():
        annotations = kernel.function.fn.__annotations__
        declared = {key: annotations[key] for key in kernel.function.arg_names if annotations[key] != "tl.constexpr"}
        forms = [("*bf16", MULTIPLES), ("*bf16", {})] if "Activations" in declared.values() else []
        for activations, multiples in [*forms, ("*fp32", {})]:
            types = TYPES | {"Activations": activations}
            parameters = [Parameter(key, types[kind], multiples.get(kind, 1)) for key, kind in declared.items()]
            for declared_constants in kernel.constants:
                constants = declared_constants | (kernel.in_fp32 if activations == "*fp32" else {})
                found.append(Variant(name, constants, parameters, kernel.warps(constants), kernel.stages))
    return found


def to_ptx(function: Any, variant: Variant) -> tuple[str, int]:
    """The PTX, and the shared memory that it needs. Fails on whatever would break the way in which Rust launches."""
    signature = {parameter.name: parameter.type for parameter in variant.parameters}
    signature |= dict.fromkeys(variant.constants, "constexpr")
    promises = {
        (index,): [["tt.divisibility", parameter.multiple_of]]
        for index, parameter in enumerate(variant.parameters)
        if parameter.multiple_of > 1
    }
    source = ASTSource(function, signature, variant.constants, promises)
    compiled = triton.compile(source, target=TARGET, options={"num_warps": variant.warps, "num_stages": variant.stages})
    ptx, facts = compiled.asm["ptx"], compiled.metadata

    overflows = narrow_products(compiled.asm["ttir"])
    assert not overflows, f"{variant.kernel} computes an offset in 32 bits: {overflows}"
    assert facts.name == variant.kernel and facts.shared <= SHARED_BYTES, (variant, facts.shared)
    assert facts.global_scratch_size == 0 and facts.profile_scratch_size == 0, variant
    assert not re.search(r"\b(atom|red)\.", ptx), f"{variant.kernel} has an atomic, whose order would vary"
    # Triton appends two pointers to scratch memory.
    bits = ["64" if parameter.type.startswith("*") else "32" for parameter in variant.parameters] + ["64", "64"]
    assert re.findall(rf"\.param \.[a-z](\d+) .*\b{variant.kernel}_param_\d+", ptx) == bits, variant
    return ptx, facts.shared


def compile_variant(variant: Variant) -> tuple[str, int]:
    return to_ptx(KERNELS[variant.kernel].function, variant)


def main() -> None:
    folder, listed = Path(sys.argv[1]), variants()
    with multiprocessing.Pool(int(os.environ.get("NUM_JOBS", "2"))) as pool:
        for index, (ptx, shared_bytes) in enumerate(pool.imap(compile_variant, listed)):
            listed[index].shared_bytes = shared_bytes
            (folder / f"{index}.ptx").write_text(ptx)
    (folder / "variants.json").write_text(json.dumps([asdict(variant) for variant in listed]))


if __name__ == "__main__":
    main()
