"""How a kernel states its parameters and its variants. The build compiles what is declared, and Rust checks each
launch against it.

Grid axis 0 always counts rows. An offset made from it, or from a loaded index, must be computed in 64 bits.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import triton.language as tl

# Pointers: to the model's type, which is bf16 or fp32, then to fp32, bytes, int32 and int64.
Activations: TypeAlias = tl.tensor
Floats: TypeAlias = tl.tensor
Bytes: TypeAlias = tl.tensor
Ints: TypeAlias = tl.tensor
Longs: TypeAlias = tl.tensor
# Pointers to a quantized matrix: its words of int32, and its scales in bf16.
Codes: TypeAlias = tl.tensor
Scales: TypeAlias = tl.tensor
# A width or a stride, in elements. Loads are vectorised in the variant which is promised that each is a multiple of 8.
Width: TypeAlias = tl.tensor

# The modules that hold kernels.
MODULES = (
    "attention",
    "convolution",
    "delta_chunks",
    "delta_gradients",
    "delta_heads",
    "delta_steps",
    "extend",
    "gate",
    "grouped",
    "logits",
    "norm",
    "quantized",
    "rotary",
    "routing",
    "rows",
)

Constants = dict[str, int]


@dataclass
class Kernel:
    function: Any
    constants: list[Constants]
    warps: Callable[[Constants], int]
    stages: int
    in_fp32: Constants


KERNELS: dict[str, Kernel] = {}


def kernel(
    warps: Callable[[Constants], int] = lambda _: 4,
    stages: int = 3,
    in_fp32: Constants | None = None,
    **constants: Sequence[int],
) -> Callable[[Any], Any]:
    """Declares a variant for each combination of the constants' values. A loop loads for `stages` turns at once.
    `in_fp32` has other constants for a model in fp32, whose products have no tensor cores and need small tiles."""

    def declare(function: Any) -> Any:
        combinations = [dict(zip(constants, values, strict=True)) for values in itertools.product(*constants.values())]
        KERNELS[function.fn.__name__] = Kernel(function, combinations, warps, stages, in_fp32 or {})
        return function

    return declare


def load_kernels() -> dict[str, Kernel]:
    for module in MODULES:
        __import__(module)
    return KERNELS
