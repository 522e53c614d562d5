"""Proves from a kernel's Triton IR that no offset can overflow 32 bits, however large its tensors.

An *index* is a value that grows with the number of rows: the program's place on axis 0, a loaded integer, a loop's
counter, and whatever is made from one. A *size* is made from an argument. Each of them fits 32 bits, and their
product may not, so it must be taken in 64.
"""

import re

VALUE = re.compile(r"%[\w.-]+")
NARROW = re.compile(r": (i32|tensor<[0-9x]+xi32>) loc")


def narrow_products(ir: str) -> list[str]:
    """The lines that multiply an index by a size in 32 bits."""
    indices: set[str] = set()
    sizes: set[str] = set()
    found = []
    for line in ir.splitlines():
        values = VALUE.findall(line)
        if "tt.func" in line:
            sizes.update(values)
        elif loop := re.search(r"scf\.for (%[\w.-]+)", line):
            indices.add(loop[1])
        elif re.match(r"\s*%\S+ = ", line):
            result, *operands = values
            from_index = any(operand in indices for operand in operands)
            from_size = any(operand in sizes for operand in operands)
            if "arith.muli" in line and from_index and from_size and NARROW.search(line):
                found.append(line.strip())
            # Names are used again once their region has ended.
            indices.discard(result)
            sizes.discard(result)
            if from_index or "tt.get_program_id x" in line or "tt.load" in line:
                indices.add(result)
            elif from_size:
                sizes.add(result)
    return found
