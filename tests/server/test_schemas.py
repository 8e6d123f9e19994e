"""Answers under schemas, from a model that writes nearly at random, held against `jsonschema` and pydantic."""

import json
from datetime import date, datetime
from decimal import Decimal
from enum import StrEnum
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field, SecretStr, create_model
from running import CHAT, FRANCE, schema

# As decimals, 0.21 is a multiple of 0.07.
CASES_TEXT = (Path(__file__).parents[2] / "core/src/chat/schema/cases.json").read_text(encoding="utf-8")
CASES = {case["name"]: case for case in json.loads(CASES_TEXT, parse_float=Decimal)}
SCHEMAS = {case["name"]: case["schema"] for case in json.loads(CASES_TEXT)}


def is_valid(wanted, value):
    dialect = jsonschema.validators.validator_for(wanted, jsonschema.Draft202012Validator)
    return dialect(wanted, format_checker=jsonschema.FormatChecker(["date", "ipv6"])).is_valid(value)


def samples(server, wanted, count):
    """The answers that ended by themselves, and the errors."""
    closing = json.loads(server.call("/v1/encode", {"input": ['"', "}", "]"]}).text)["input_ids"]
    bias = {token: 40 for [token] in closing}
    fields = {"messages": FRANCE, "max_tokens": 120, "temperature": 2, "top_k": 0, "top_p": 1, "logit_bias": bias}
    replies = [json.loads(server.call(CHAT, fields | schema(wanted) | {"seed": seed}).text) for seed in range(count)]
    choices = [choice for reply in replies for choice in reply.get("choices", [])]
    answers = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    return answers, [reply["error"]["message"] for reply in replies if "error" in reply]


@pytest.mark.parametrize("name", CASES)
def test_the_unit_tests_expect_what_jsonschema_says(name):
    case = CASES[name]
    assert all(is_valid(case["schema"], value) for value in case["valid"])
    assert not any(
        is_valid(case["schema"], value) for value in case.get("invalid", []) + case.get("caught_at_the_end", [])
    )


@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_accepted_and_no_finished_answer_fails_it(tiny, name):
    answers, errors = samples(tiny, SCHEMAS[name], 4)
    assert answers
    assert all(is_valid(CASES[name]["schema"], json.loads(answer, parse_float=Decimal)) for answer in answers)
    assert all("answer fails the schema" in error for error in errors)


class Colour(StrEnum):
    RED = "red"
    GREEN = "green"


class Leaf(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["branch"] = "branch"
    child: Annotated["Branch | Leaf", Field(discriminator="kind")]


FIELDS = {
    "an unsigned 64-bit integer": Annotated[int, Field(ge=0, lt=2**64)],
    "a range of floats": Annotated[float, Field(gt=0.25, le=1e300)],
    "a date": date,
    "a moment": datetime,
    "a UUID": UUID4,
    "an address": IPv4Address | IPv6Address,
    "a path": Path,
    "bytes": bytes,
    "a secret": SecretStr,
    "a set": Annotated[set[Colour], Field(min_length=2)],
    "a tuple": tuple[bool, Colour],
    "a record": Annotated[dict[Colour, bool], Field(min_length=1)],
    "a recursive union with default tags": Branch,
}


@pytest.mark.parametrize("name", FIELDS)
def test_pydantic_reads_every_answer(tiny, name):
    model = create_model("Answer", __config__=ConfigDict(extra="forbid"), field=(FIELDS[name], ...))
    answers, errors = samples(tiny, model.model_json_schema(), 4)
    assert answers and not errors
    for answer in answers:
        model.model_validate_json(answer)
