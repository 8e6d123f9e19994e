"""instructor, on a real model whose template knows no tools. It asks for an object by a forced tool call."""

import instructor
import pytest
from errands import MODEL
from pydantic import BaseModel
from running import CHECKPOINTS, Server

SMOLLM2 = CHECKPOINTS.parents[2] / "shared/models/smollm2-135m-awq"


class Person(BaseModel):
    city: str
    age: int


@pytest.mark.real_model
def test_an_object_comes_from_the_real_smollm2(monkeypatch):
    with Server(model=SMOLLM2) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        client = instructor.from_provider(f"openai/{MODEL}")
        messages = [{"role": "user", "content": "I am 31 years old and live in Paris."}]
        # This model samples unless it is told not to.
        person = client.create(response_model=Person, messages=messages, temperature=0)
    assert (person.city, person.age) == ("Paris", 31)
