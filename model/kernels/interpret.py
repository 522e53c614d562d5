"""interpret.py FOLDER: runs launches in Triton's interpreter, on tensors in FOLDER/memory, which Rust maps too.

Each line of standard input is a launch. The reply is a line too: null, or the error. Unlike a GPU, this refuses any
access outside the launch's tensors. FOLDER is removed at the end.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton.language as tl
from declare import load_kernels
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

SCALARS = {"i32": (np.int32, tl.int32), "fp32": (np.float32, tl.float32)}
ELEMENTS = {"*bf16": tl.bfloat16, "*fp32": tl.float32, "*u8": tl.uint8, "*i32": tl.int32, "*i64": tl.int64}


def widened(handle: TensorHandle) -> TensorHandle:
    if handle.dtype != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(values: Any) -> TensorHandle:
    bits = np.asarray(values, np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def mend_arithmetic() -> None:
    """The interpreter holds bf16 as integers. It multiplies those in `tl.dot`, and truncates where a GPU rounds.
    Unlike a GPU's, its products round a row by its place in the tile, unless they sum in more digits than they keep.
    """
    cast = InterpreterBuilder.cast_impl

    def mended_cast(builder: Any, source: TensorHandle, target: Any) -> TensorHandle:
        source = widened(source)
        return rounded(source.data) if target.scalar == tl.bfloat16 else cast(builder, source, target)

    def mended_dot(_: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *options: Any) -> TensorHandle:
        product = np.matmul(widened(a).data, widened(b).data, dtype=np.float64)
        return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    InterpreterBuilder.cast_impl = mended_cast
    InterpreterBuilder.create_dot = mended_dot


def skip_repeated_work() -> None:
    """The interpreter swaps all of Triton's language for its own at every call of a function, since its process might
    compile kernels too. This one does not. It also works out overflow checks that it never looks at."""
    swap, swapped = interpreter._patch_lang, set()

    def swap_once(function: Any) -> Any:
        if function.__module__ not in swapped:
            swapped.add(function.__module__)
            swap(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = swap_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def guard_memory(bounds: list[int]) -> None:
    """`bounds` holds, in order, the address at which each stretch of tensors starts and that at which it ends."""
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def check(pointers: TensorHandle, mask: TensorHandle) -> None:
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            first, last = np.searchsorted(bounds, [int(used.min()), int(used.max())], side="right")
            if first != last or first % 2 == 0:
                raise IndexError("the kernel went outside its tensors")

    def guarded_load(builder: Any, pointers: TensorHandle, mask: TensorHandle, *rest: Any) -> TensorHandle:
        check(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def guarded_store(builder: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any) -> Any:
        check(pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    InterpreterBuilder.create_masked_load = guarded_load
    InterpreterBuilder.create_masked_store = guarded_store


def argument(kind: str, value: Any, base: int) -> tl.tensor:
    if kind in ELEMENTS:
        array_type, triton_type, value = np.uint64, tl.pointer_type(ELEMENTS[kind]), base + value
    else:
        array_type, triton_type = SCALARS[kind]
    return tl.tensor(TensorHandle(np.array([value], array_type), triton_type), triton_type)


def serve(memory_file: Path) -> None:
    kernels = load_kernels()
    bounds: list[int] = []
    mend_arithmetic()
    skip_repeated_work()
    guard_memory(bounds)
    np.seterr(all="ignore")
    print("null", flush=True)
    for line in sys.stdin:
        launch, memory = json.loads(line), np.memmap(memory_file, mode="r+")
        bounds[:] = [memory.ctypes.data + offset for offset in launch["bounds"]]
        arguments = [argument(kind, value, memory.ctypes.data) for kind, value in launch["arguments"]]
        try:
            kernels[launch["kernel"]].function[tuple(launch["grid"])](*arguments, **launch["constants"])
            print("null", flush=True)
        except Exception as error:
            print(json.dumps(str(error)), flush=True)


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]) / "memory")
    finally:
        shutil.rmtree(sys.argv[1])
