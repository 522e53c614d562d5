"""The build refuses a kernel whose offsets could pass 2^31 in 32 bits. src/ops/tests.rs runs this."""

import sys
from pathlib import Path

import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).parent.parent / "kernels"))
from compile import Parameter, Variant, to_ptx  # noqa: E402


@triton.jit
def clear(X, ROWS, width, WAY: tl.constexpr, WIDE: tl.constexpr):
    for counter in range(width):
        if WAY == 0:
            row = tl.program_id(0) * 4 + 1
        elif WAY == 1:
            row = tl.load(ROWS + tl.arange(0, 32))
        else:
            row = counter
        if WIDE:
            row = row.to(tl.int64)
        tl.store(X + row * (2 * width), 0.0)


PARAMETERS = [Parameter("X", "*fp32", 1), Parameter("ROWS", "*i32", 1), Parameter("width", "i32", 1)]
for way in range(3):
    to_ptx(clear, Variant("clear", {"WAY": way, "WIDE": 1}, PARAMETERS, 1))
    try:
        to_ptx(clear, Variant("clear", {"WAY": way, "WIDE": 0}, PARAMETERS, 1))
    except AssertionError as error:
        assert "in 32 bits" in str(error), error
    else:
        sys.exit(f"the narrow offset of way {way} passed")
