"""Describes a function to a model, from its annotations and its docstring, in the form that transformers gives."""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

JSON_TYPES: dict[Any, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}


def one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def of_choices(values: list[Any]) -> Schema:
    return {"type": one_or_all(list({JSON_TYPES[type(value)]: None for value in values})), "enum": values}


def of_union(members: tuple[Any, ...]) -> Schema:
    schemas = [of_type(member) for member in members if member is not type(None)]
    if len(schemas) == 1:
        schema = schemas[0]
    elif all(list(each) == ["type"] and isinstance(each["type"], str) for each in schemas):
        schema = {"type": one_or_all(sorted({each["type"] for each in schemas}))}
    else:
        schema = {"anyOf": schemas}
    return {**schema, "nullable": True} if type(None) in members else schema


def of_type(hint: Any) -> Schema:
    kind, within = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if kind is typing.Union or kind is types.UnionType:
        return of_union(within)
    if kind is typing.Literal:
        return of_choices(list(within))
    if isinstance(kind, enum.EnumMeta):
        return of_choices([member.value for member in typing.cast(Any, kind)])
    if kind not in JSON_TYPES:
        raise TypeError(f"{hint!r} is not a type that JSON has")
    schema: Schema = {"type": JSON_TYPES[kind]}
    if within and (kind is list or within[-1] is ...):
        schema["items"] = of_type(within[0])
    elif within and kind is tuple:
        schema["prefixItems"] = [of_type(each) for each in within]
    elif within:
        schema["additionalProperties"] = of_type(within[1])
    return schema


def sections(docstring: str) -> dict[str, str]:
    """A docstring in Google's style, by heading. What comes before any heading is under the empty one."""
    first, *rest = re.split(r"^\s*(Args|Returns|Raises):", docstring, flags=re.MULTILINE)
    return {"": first, **dict(zip(rest[::2], rest[1::2], strict=True))}


def argument_texts(section: str, names: list[str]) -> dict[str, str]:
    """Each argument's description, which may run over several lines."""
    texts: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in filter(str.strip, section.splitlines()):
        start = re.fullmatch(r"\s*(\w+)\s*(?:\(.*?\))?:(.*)", line)
        if start and start[1] in names:
            lines = texts[start[1]] = []
            line = start[2]
        lines.append(line.strip())
    return {name: " ".join(lines).strip() for name, lines in texts.items()}


def described(schema: Schema, text: str | None) -> Schema:
    if text is None:
        return schema
    if choices := re.fullmatch(r"(.*)\(choices:(.*)\)", text, flags=re.IGNORECASE):
        text, schema = choices[1].strip(), {**schema, "enum": json.loads(choices[2])}
    return {**schema, "description": text}


def of_function(function: Callable[..., Any]) -> Schema:
    name, hints = function.__name__, typing.get_type_hints(function)
    parameters = inspect.signature(function).parameters
    docstring = sections(inspect.getdoc(function) or "")
    texts = argument_texts(docstring.get("Args", ""), list(parameters))
    properties = {}
    for argument in parameters:
        if argument not in hints:
            raise TypeError(f"the argument `{argument}` of `{name}` needs a type annotation")
        try:
            properties[argument] = described(of_type(hints[argument]), texts.get(argument))
        except TypeError as error:
            raise TypeError(f"the argument `{argument}` of `{name}` cannot be shown to a model: {error}") from None
    arguments: Schema = {"type": "object", "properties": properties}
    if required := [argument for argument, each in parameters.items() if each.default is each.empty]:
        arguments["required"] = required
    schema = {"name": name, "description": docstring[""].strip(), "parameters": arguments}
    try:
        returns = docstring.get("Returns")
        schema["return"] = {**of_type(hints["return"]), **({"description": returns.strip()} if returns else {})}
    except (KeyError, TypeError):
        # A result is shown as text, whatever its type.
        pass
    return {"type": "function", "function": schema}
