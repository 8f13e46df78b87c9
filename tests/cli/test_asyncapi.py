import gzip
import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

pytestmark = pytest.mark.anyio

SPECIFICATION = Path(__file__).with_name("asyncapi") / "3.0.0.json.gz"
APP = '''
from dataclasses import dataclass, make_dataclass
import msgspec, pydantic
from headrace import Message, Router, by_type, event, in_batches
from headrace.jobs import JobQueue
from headrace.middlewares import Reply
from headrace.pubsub import from_url

print("importing")
router = Router("shop", bus := from_url("memory://"))

@event("order.placed")
@dataclass
class Placed:
    count: pydantic.PositiveInt
    place: tuple[float, float]

@event("order.paid")
class Paid(pydantic.BaseModel):
    order_id: int = pydantic.Field(alias="orderId")

class Cat(msgspec.Struct, tag=True):
    discriminator: int
    kittens: "list[Cat]" = []

class Dog(msgspec.Struct, tag=True): ...

async def on_placed(event: Placed) -> list[Paid | Message] | None: ...
async def on_paid(event: Paid | Placed) -> None: ...
router.add_handler("orders", by_type(on_placed, on_paid), topic="orders", publish_to="orders")

@router.handler("ask/pets", topic="pets/all", middlewares=[Reply()])
async def ask(text: str) -> list[Cat | Dog]:
    """Lists the pets."""

async def store(cats: list[make_dataclass("Cat", [("name", str)])]) -> list[int | Exception]: ...
router.add_handler("store", in_batches(store), topic="pets_all", publish_to="ids")

@router.handler("raw", topic="raw", publish_to="odd", middlewares=[Reply("answers")])
def raw(message) -> Router: ...

@JobQueue("reports", bus).worker(router)
async def build(text: str) -> int: ...
'''


async def test_the_document_is_valid_and_its_schemas_fit_the_payloads(headrace, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    document = json.loads((await headrace("asyncapi", "app:router").ended()).out)
    specification = Draft7Validator(json.loads(gzip.decompress(SPECIFICATION.read_bytes())))
    specification.validate(document)
    assert not specification.is_valid(document | {"operations": {"a": {"action": "send"}}})

    def follow(reference):
        return reduce(getitem, reference["$ref"].split("/")[1:], document)

    def summary(part):
        messages = map(follow, part["messages"])
        return follow(part["channel"])["address"], [
            m.get("name", m["contentType"]) for m in messages
        ]

    def fits(part, payload):
        schema = follow(part["messages"][0])["payload"]
        return Draft7Validator({"allOf": [schema], "components": document["components"]}).is_valid(
            payload
        )

    *_, job = (operations := document["operations"]).values()
    assert {
        name: (each["action"], *summary(each))
        for name, each in operations.items()
        if each is not job
    } == {
        "orders": ("receive", "orders", ["order.placed", "order.paid"]),
        "orders.publish": ("send", "orders", ["order.paid", "application/octet-stream"]),
        "ask_pets": ("receive", "pets/all", ["text/plain"]),
        "store": ("receive", "pets_all", ["application/json"]),
        "store.publish": ("send", "ids", ["application/json"]),
        "raw": ("receive", "raw", ["application/octet-stream"]),
        "raw.publish": ("send", "odd", ["application/json"]),
    }
    reply = operations["ask_pets"]["reply"]
    assert summary(reply)[0] == "pets/all.replies"
    assert summary(operations["raw"]["reply"])[0] == "answers"
    assert summary(job)[1] == ["application/json"]
    assert operations["ask_pets"]["description"] == "Lists the pets."
    placed = {"count": 1, "place": [1, 2]}
    cat = {"type": "Cat", "discriminator": 1}
    for part, right, wrong in [
        (operations["orders"], placed, placed | {"count": -5}),
        (operations["orders"], placed, placed | {"place": [1, "2"]}),
        (operations["orders.publish"], {"orderId": 1}, {"order_id": 1}),
        (reply, [cat | {"kittens": [cat]}, {"type": "Dog"}], [cat | {"discriminator": "1"}]),
        (operations["store"], {"name": "Tom"}, cat),
        (operations["store.publish"], 1, [1]),
        (job, "text", 1),
    ]:
        assert (fits(part, right), fits(part, wrong)) == (True, False)
