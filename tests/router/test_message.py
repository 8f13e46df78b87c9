import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pydantic
import pytest

from headrace import HeadraceError, Message, Reject


@dataclass
class Point:
    x: int


class Login(pydantic.BaseModel):
    user_id: int = pydantic.Field(alias="userId")


def test_the_first_verdict_wins():
    acked, nacked = Message(), Message()
    assert (acked.ack(), acked.nack(), acked.ack()) == (True, False, True)
    assert (nacked.nack(), nacked.ack(), nacked.nack()) == (True, False, True)


def test_of_threads_that_race_only_one_side_wins():
    with ThreadPoolExecutor(2) as pool:
        for message in (Message() for _ in range(200)):
            ack, nack = pool.submit(message.ack), pool.submit(message.nack)
            assert ack.result() != nack.result()


def test_each_message_gets_a_uuid_of_its_own_and_keeps_it():
    message = Message()
    assert message.uuid == message.uuid == str(uuid.UUID(message.uuid)) != Message().uuid
    assert uuid.UUID(message.uuid).version == 4


def test_a_copy_is_unsettled_and_shares_no_metadata():
    original = Message("x", metadata={"a": "1"}, key="k", to="t")
    original.ack()
    copy = original.copy()
    copy.metadata["a"] = "2"
    assert (copy.uuid, copy.payload, copy.key, copy.to) == (original.uuid, b"x", "k", "t")
    assert original.metadata == {"a": "1"}
    assert copy.nack()


def test_text_that_is_not_utf8_round_trips():
    assert Message(b"\xff\xfe".decode("utf-8", "surrogateescape")).payload == b"\xff\xfe"


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Point(1), Point),
        ({"a": [1, None]}, dict),
        (Login(userId=7), Login),
        ([Login(userId=7)], list[Login]),
    ],
)
def test_json_round_trips(value, kind):
    assert Message.of(value).json(kind) == value


@pytest.mark.parametrize("payload", [b"", b"{", b'{"x": "one"}', b'"\xff"', b"[" * 100_000])
@pytest.mark.parametrize("kind", [Point, Login, list])
def test_a_payload_that_does_not_decode_is_rejected(payload, kind):
    with pytest.raises(Reject, match="not JSON for"):
        Message(payload).json(kind)


def test_neither_a_repr_nor_a_decoding_error_quotes_the_payload():
    message = Message('{"userId": "hunter2"}', metadata={"token": "hunter2"})
    with pytest.raises(Reject, match="userId") as caught:
        message.json(Login)
    assert "hunter2" not in f"{message!r} {caught.value}"


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: Message({"a": 1}), "Message.of"),
        (lambda: Message("\ud800"), "surrogate"),
        (lambda: Message(key=5), r"str\(key\)"),
        (lambda: Message(uuid=uuid.uuid4()), "uuid must be a string"),
        (lambda: Message(metadata={"n": 1}), "'n': int"),
        (lambda: Message(metadata=["n"]), "must be a dict"),
        (lambda: Message(to=""), "to must not be empty"),
        (lambda: Message.of(object()), "cannot encode object"),
        (lambda: Message().nack(-1), "0 or more"),
        (lambda: Message().on_settled(None), "callable"),
        (lambda: Message("1").json(ThreadPoolExecutor), "use a dataclass"),
    ],
)
def test_a_wrong_argument_says_what_to_change(make, advice):
    with pytest.raises(HeadraceError, match=advice):
        make()
