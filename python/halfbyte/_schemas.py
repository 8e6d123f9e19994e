"""JSON schemas, from pydantic's classes and from functions."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import RequestError
from ._prompts import is_list

_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    types.NoneType: "null",
    list: "array",
    dict: "object",
}


def is_pydantic(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def json_schema(schema: Any) -> object:
    if is_pydantic(schema):
        return _closed(schema.model_json_schema())
    if schema is None or isinstance(schema, Mapping):
        return schema
    raise RequestError(f"`schema` must be a pydantic class, or a JSON schema as a dict, not {schema!r:.60}")


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic would drop the fields that a class lacks, and a small model invents them until its context is full."""
    for part in [schema, *schema.get("$defs", {}).values()]:
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def definitions(tools: Any) -> list[object] | None:
    """Each tool in the form of OpenAI's chat completions."""
    if tools is not None and not is_list(tools):
        raise RequestError("`tools` must be a list")
    return None if tools is None else [_definition(tool) for tool in tools]


def _definition(tool: Any) -> object:
    if isinstance(tool, Mapping):
        return tool if "function" in tool else {"type": "function", "function": tool}
    if not (callable(tool) and hasattr(tool, "__name__")):
        raise RequestError(f"a tool must be a named function, a pydantic class or a dict, not {tool!r:.60}")
    description = {"description": inspect.cleandoc(tool.__doc__)} if tool.__doc__ else {}
    parameters = tool.model_json_schema() if is_pydantic(tool) else _parameters(tool)
    return {"type": "function", "function": {"name": tool.__name__, **description, "parameters": parameters}}


def _parameters(function: Callable[..., Any]) -> dict[str, object]:
    try:
        hints = typing.get_type_hints(function)
        every = inspect.signature(function).parameters.values()
        named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        properties = {each.name: _of_type(hints.get(each.name, Any)) for each in named}
    except (NameError, TypeError, ValueError) as cause:
        advice = "give a pydantic class or a dict in its place"
        raise RequestError(f"the tool {function.__name__} cannot be described: {cause}; {advice}") from None
    required = [each.name for each in named if each.default is each.empty]
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def _of_type(hint: Any) -> dict[str, object]:
    origin = typing.get_origin(hint) or hint or types.NoneType
    members = typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal:
        return {"enum": list(members)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_of_type(member) for member in members]}
    if origin not in _JSON_TYPES:
        raise TypeError(f"{hint} is no type of JSON's")
    contents = {"items" if origin is list else "additionalProperties": _of_type(members[-1])} if members else {}
    return {"type": _JSON_TYPES[origin], **contents}
