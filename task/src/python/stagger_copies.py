"""An environment lives in another process than the rewards, which get a copy of the attributes that they ask for."""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import inspect
import io
import itertools
import json
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

# Code may compute an attribute's name, so plain data of up to this size is copied though no reward names it.
SMALL_BYTES = 16_384
# A reward's own code is reached long before so many objects, and a library's may be endless.
MOST_OBJECTS = 5_000
ABSENT = object()


class Reach:
    """The names and the texts in a function's code, and in the code that it refers to."""

    def __init__(self, function: object) -> None:
        self.words = {"__call__", "__wrapped__"}
        # Of modules, classes and instances, in which only what is named counts.
        self.namespaces: dict[int, Mapping[str, Any]] = {}
        seen: dict[int, object] = {}
        found = [function]
        while found and len(seen) < MOST_OBJECTS:
            seen.update((id(item), item) for item in found)
            parts: list[Any] = []
            for item in found:
                with contextlib.suppress(Exception):
                    parts.extend(self.parts_of(item))
            parts += [space[name] for space in self.namespaces.values() for name in self.words.intersection(space)]
            found = list({id(part): part for part in parts if id(part) not in seen}.values())

    def parts_of(self, item: Any) -> Iterator[Any]:
        kind = type(item)
        if kind is str:
            self.words.update(word for word in item[:100].split(".") if word.isidentifier())
        elif kind is types.CodeType:
            self.words.update(item.co_names)
            yield from item.co_consts
        elif kind is types.FunctionType:
            if str(item.__module__).partition(".")[0] not in sys.stdlib_module_names:
                self.namespaces[id(item.__globals__)] = item.__globals__
                yield from (item.__code__, item.__defaults__, item.__kwdefaults__)
            yield from (cell.cell_contents for cell in item.__closure__ or ())
        elif kind in (types.MethodType, staticmethod, classmethod):
            yield from (item.__func__, getattr(item, "__self__", None))
        elif kind is functools.partial:
            yield from (item.func, item.args, item.keywords)
        elif kind in (list, tuple, set, frozenset, dict):
            yield from itertools.islice(item.items() if kind is dict else item, 100)
        else:
            yield from item.__bases__ if issubclass(kind, type) else [kind]
            self.namespaces[id(item)] = vars(item)


class SmallBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > SMALL_BYTES:
            raise OverflowError
        return super().write(data)


class PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Python asks this for all but its own plain types."""
        raise TypeError


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Its factory is often a lambda, which has no name to be found by.
        if isinstance(value, collections.defaultdict) and not isinstance(value.default_factory, type):
            return dict, (dict(value),)
        return NotImplemented


def copy_of(instance: object, wanted: list[str]) -> str:
    """As JSON: the class, and for each attribute its pickle, or why there is none."""
    kind, names = type(instance), set(wanted)
    # A method runs on the copy, and needs what it names.
    for _ in range(3):
        methods = [inspect.getattr_static(kind, name, None) for name in names]
        names.update(*(method.__code__.co_names for method in methods if inspect.isfunction(method)))
    # Classes that came from a notebook can be found again only by the library that brought them.
    pickler = getattr(sys.modules.get("cloudpickle"), "Pickler", Pickler)
    pickles, missing = {}, {}
    for name in dir(instance):
        stored = inspect.getattr_static(instance, name, None)
        if name.startswith("__") or inspect.isfunction(stored):
            continue
        is_named = not names.isdisjoint([name, "__dict__", "vars"])
        buffer = io.BytesIO() if is_named else SmallBuffer()
        try:
            value = getattr(instance, name, ABSENT) if is_named or inspect.ismemberdescriptor(stored) else stored
            if value is not ABSENT:
                (pickler if is_named else PlainPickler)(buffer).dump(value)
                pickles[name] = base64.b64encode(buffer.getvalue()).decode()
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}" if is_named else "the reward's code never names it"
    found_by = {"module": kind.__module__, "name": kind.__name__, "path": sys.path}
    return json.dumps({**found_by, "pickles": pickles, "missing": missing})


def restore(copied: str) -> Any:
    """Something that reads like the instance. Its class is the real one, if the reward's code has imported that."""
    copy = json.loads(copied)
    real = getattr(sys.modules.get(copy["module"]), copy["name"], None)

    @functools.cache
    def value(name: str) -> Any:
        sys.path.extend(folder for folder in copy["path"] if folder not in sys.path)
        return pickle.loads(base64.b64decode(copy["pickles"][name]))

    def find(self: Any, name: str) -> Any:
        if name in copy["pickles"]:
            return value(name)
        if name in copy["missing"]:
            # With an AttributeError, a default would stand in for it in silence.
            raise LookupError(f"the environment's `{name}` was not copied for the reward: {copy['missing'][name]}")
        if inspect.isfunction(method := inspect.getattr_static(real, name, None)):
            return types.MethodType(method, self)
        raise AttributeError(f"the copy of {copy['name']} has no attribute `{name}`")

    members = {
        "__getattr__": find,
        "__dict__": property(lambda _: {name: value(name) for name in copy["pickles"]}),
        "__class__": property(lambda self: real if isinstance(real, type) else type(self)),
    }
    return type(copy["name"], (), members)()
