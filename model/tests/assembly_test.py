"""assembly_test.py FOLDER: NVIDIA's assembler takes the build's PTX for Hopper and Blackwell, as the driver must. The
build itself assembles it for Ampere. src/ops/tests.rs runs this.

It takes the largest variant of each kernel that a model in bf16 uses, or with --all every variant.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton

PROGRAMS = Path(triton.__file__).parent / "backends/nvidia/bin"
ASSEMBLERS = {"sm_90": "ptxas", "sm_100": "ptxas-blackwell"}
# Registers that do not fit go to memory. A few are harmless.
MOST_SPILLED_BYTES = 1024

folder = Path(sys.argv[1])
variants = list(enumerate(json.loads((folder / "variants.json").read_text())))
usual = {v["kernel"]: index for index, v in variants if any(p["multiple_of"] > 1 for p in v["parameters"])}
largest = {v["kernel"]: index for index, v in variants} | usual
chosen = [index for index, _ in variants] if "--all" in sys.argv else list(largest.values())


def assemble(job):
    index, target = job
    command = [PROGRAMS / ASSEMBLERS[target], "-v", f"-arch={target}", folder / f"{index}.ptx", "-o", os.devnull]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, (variants[index], target, result.stderr)
    spilled = int(re.search(r"(\d+) bytes spill stores", result.stderr)[1])
    assert spilled <= MOST_SPILLED_BYTES or index not in usual.values(), (variants[index], target, spilled)


assert len(largest) > 20
with ThreadPoolExecutor(2) as pool:
    list(pool.map(assemble, [(index, target) for index in chosen for target in ASSEMBLERS]))
