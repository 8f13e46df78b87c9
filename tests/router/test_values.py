"""What is sent arrives equal, or is refused when it is sent, naming the field."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, Generic, Literal, NewType, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
import pytest
from django.utils.safestring import SafeString
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretBytes, SecretStr

from headrace import ArgumentError, ArgumentTypeError, Message, Reject, Requester, by_type, event
from headrace.middlewares import Reply

pytestmark = pytest.mark.anyio

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")


def records(annotation):
    """A class of each library, with one field."""
    body = {"__annotations__": {"it": annotation}}
    return [
        dataclass(type("Plain", (), dict(body))),
        msgspec.defstruct("Struct", [("it", annotation)]),
        pydantic.create_model("Model", it=(annotation, ...)),
        pydantic.dataclasses.dataclass(type("Checked", (), dict(body))),
    ]


class Text(str):
    pass


class Number(float):
    pass


ZONED = st.datetimes(
    datetime(1800, 1, 1), datetime(2100, 1, 1), timezones=st.timezones(), allow_imaginary=True
)
TEXT = st.text(st.characters()) | st.text().map(Text)
FLOATS = st.floats() | st.floats().map(Number)
ANY = st.recursive(
    st.none() | st.integers() | FLOATS | TEXT | ZONED | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
FIELDS = {
    "float": (float | None, FLOATS | st.none()),
    "floats": (dict[str, list[float]], st.dictionaries(TEXT, st.lists(FLOATS, max_size=3))),
    "text": (str, TEXT),
    "bytes": (bytes, st.binary()),
    "time": (datetime, ZONED),
    "times": (frozenset[datetime], st.frozensets(ZONED, max_size=2)),
    "duration": (timedelta, st.timedeltas()),
    "decimal": (Decimal, st.decimals(allow_nan=False)),
    "uuid": (UUID, st.uuids()),
    "any": (Any, ANY),
}


def instants(value):
    if isinstance(value, datetime):
        return value.astimezone(UTC)
    if isinstance(value, list | frozenset):
        return type(value)(map(instants, value))
    return {k: instants(v) for k, v in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("name", FIELDS)
def test_a_record_arrives_equal_or_is_refused_naming_its_field(name):
    annotation, values = FIELDS[name]
    kinds, sent = records(annotation), []

    @settings(max_examples=150)
    @given(st.sampled_from(kinds), values)
    def check(kind, value):
        try:
            record = kind(it=value)
        except pydantic.ValidationError:
            return
        try:
            sent.append(message := Message.of(record))
        except (ArgumentError, ArgumentTypeError) as error:
            assert "it" in str(error).partition(":")[2]  # noqa: PT017
        else:
            assert instants(message.json(kind).it) == instants(record.it)

    check()
    assert len(sent) > 30


@given(st.recursive(st.none() | FLOATS | st.text(), st.lists, max_leaves=8))
def test_plain_values_arrive_equal_unless_a_float_is_not_finite(value):
    if "nan" in repr(numbers := floats_in(value)) or not all(map(math.isfinite, numbers)):
        with pytest.raises(ArgumentError, match="JSON cannot hold"):
            Message.of(value)
    else:
        assert Message.of(value).json() == value


def floats_in(value):
    if isinstance(value, list):
        return [number for part in value for number in floats_in(part)]
    return [value] if isinstance(value, float) else []


class Login(BaseModel):
    password: SecretStr | SecretBytes


@dataclass
class Reading:
    value: float | None


@pytest.mark.parametrize(
    ("value", "place"),
    [
        (Login(password=SecretStr("hunter2")), "password"),
        ({"logins": [Login(password=SecretBytes(b"hunter2"))]}, r"\['logins'\]\[0\].*password"),
        ({"token": SecretStr("hunter2")}, "token"),
        (Reading(math.inf), "value"),
        ({"none": None, "ratio": [1.0, math.nan]}, r"\['ratio'\]\[1\]"),
        ([Reading(None), Reading(numpy.float64("-inf"))], r"\[1\].*value"),
    ],
)
def test_a_secret_or_a_float_that_json_lacks_is_refused_every_time(value, place):
    for _ in range(300):
        Message.of(Reading(None))
        with pytest.raises(ArgumentError, match=place) as refusal:
            Message.of(value)
    assert "hunter2" not in str(refusal.value)


class Account(BaseModel):
    model_config = pydantic.ConfigDict(str_max_length=3)
    name: str = "ada"


class Ticket(BaseModel):
    seats: list[int] = []
    prices: dict[str, int] = {}


class Parcel(BaseModel):
    state: Literal["new", "sent"] = "new"


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Ticket, "seats", None),
        (Ticket, "seats", [1, None]),
        (Ticket, "prices", {"\ud800": 1}),
        (Parcel, "state", "lost"),
        (Account, "name", "grace"),
    ],
)
def test_a_value_assigned_to_a_model_is_refused_if_it_would_not_arrive(kind, name, value):
    setattr(model := kind(), name, value)
    with pytest.raises(ArgumentError, match=name):
        Message.of(model)


def test_a_default_of_none_that_its_annotation_forbids_arrives():
    class Search(BaseModel):
        text: str
        page: int = None

    assert Message.of(Search(text="tea")).json(Search) == Search(text="tea")


def test_a_field_that_equality_ignores_must_arrive_too():
    class User(BaseModel):
        id: int
        password: SecretStr

        def __eq__(self, other):
            return self.id == other.id

        __hash__ = None

    @dataclass
    class Sample:
        ratio: float | None = field(compare=False)

    class Team(BaseModel):
        lead: User

    user = User(id=1, password="hunter2")
    for value, name in [(user, "password"), (Team(lead=user), "lead"), (Sample(math.inf), "ratio")]:
        with pytest.raises(ArgumentError, match=name):
            Message.of(value)
    assert Message.of(Sample(None)).json() == {"ratio": None}


def test_asterisks_and_nulls_that_are_meant_are_sent():
    assert Message.of({"shown": "**********", "it": None}).json()["shown"] == "**********"


def test_a_serializer_that_the_user_wrote_is_the_users_choice():
    class Revealed(BaseModel):
        token: SecretStr
        rounded: Annotated[float, pydantic.PlainSerializer(round)]
        ratio: float = 0.0

        @pydantic.field_serializer("token", when_used="json")
        def reveal(self, token):
            return token.get_secret_value()

    sent = Message.of(Revealed(token="t", rounded=1.4)).json()
    assert sent == {"token": "t", "rounded": 1, "ratio": 0.0}
    with pytest.raises(ArgumentError, match="ratio"):
        Message.of(Revealed(token="t", rounded=1.4, ratio=math.inf))


@pytest.mark.parametrize("library", range(4))
@pytest.mark.parametrize("time", [(2026, 10, 25, 2, 30), (2026, 3, 29, 2, 30)])
@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_in_an_hour_that_repeats_or_is_skipped_is_sent(library, time, fold):
    kind = event("it.happened")(records(datetime)[library])
    when = datetime(*time, tzinfo=BERLIN, fold=fold)
    assert Message.of(kind(it=when)).json(kind).it.timestamp() == when.timestamp()


def test_an_offset_with_seconds_keeps_its_instant():
    when = datetime(1900, 1, 1, tzinfo=timezone(timedelta(minutes=19, seconds=32)))
    assert Message.of([when]).json(list[datetime]) == [when]


def test_a_private_attribute_is_no_field():
    @event("with.private")
    class Model(BaseModel):
        id: int
        _cache: dict = pydantic.PrivateAttr(default_factory=dict)

    (model := Model(id=1))._cache["a"] = 1
    assert Message.of(model).json() == {"id": 1}


def test_a_subclass_in_a_field_is_refused_rather_than_cut_short():
    class Animal(BaseModel):
        name: str

    class Pen(BaseModel):
        animal: Animal

    assert Message.of(Pen(animal=Animal(name="a"))).json() == {"animal": {"name": "a"}}

    class Dog(Animal):
        breed: str

    with pytest.raises(ArgumentError, match="`animal` would arrive as Animal"):
        Message.of(Pen(animal=Dog(name="a", breed="b")))


def test_a_subclass_of_a_basic_type_is_sent_as_that_type():
    class Count(int):
        pass

    class Time(datetime):
        pass

    value = {SafeString("k"): [numpy.float64(1.5), SafeString("<b>"), Count(3), Time(2026, 1, 2)]}
    assert Message.of(value).json() == {"k": [1.5, "<b>", 3, "2026-01-02T00:00:00"]}
    assert Message.of(Reading(numpy.float64(1.5))).json() == {"value": 1.5}
    message = Message(key=SafeString("k"), metadata={Text("a"): SafeString("b")})
    assert {*map(type, (message.key, *message.metadata, message.metadata["a"]))} == {str}


def test_a_type_that_json_lacks_is_refused_naming_its_place():
    with pytest.raises(ArgumentTypeError, match=r"\['a'\]\[1\].*object"):
        Message.of({"a": [1, object()]})


def test_pydantic_dataclasses_have_their_aliases_at_any_depth():
    @pydantic.dataclasses.dataclass
    class Point:
        left: int = pydantic.Field(alias="x")

    kind = dict[str, list[list[Point]]]
    assert Message.of({"a": [[], [Point(x=1)]]}).json(kind) == {"a": [[], [Point(x=1)]]}


def test_a_computed_field_that_its_class_forbids_is_left_out():
    class Box(BaseModel, extra="forbid"):
        side: int

        @pydantic.computed_field
        def area(self) -> int:
            return self.side**2

    assert Message.of(Box(side=2)).json(Box) == Box(side=2)


@pytest.mark.slow
def test_an_aiogram_update_is_sent_as_it_came():
    from aiogram.types import Update

    chat = {"id": 1, "type": "private"}
    message = {"message_id": 1, "date": 1_700_000_000, "chat": chat, "text": "a"}
    came = {"update_id": 1, "message": message | {"link_preview_options": {"is_disabled": True}}}
    assert Message.of(Update.model_validate(came)).json() == came


@pytest.mark.parametrize("half", ["\\ud83d", "\\uDE00 ", "\\ud83d\\ud83d\\ude00"])
def test_half_a_surrogate_pair_is_read_or_refused_by_name(half):
    message = Message(f'{{"it": "{half}"}}')
    plain, _, model, _ = records(str)
    assert message.json(plain).it[0] in "\ud83d\ude00"
    with pytest.raises(Reject, match=r"(?i)half a surrogate pair, \\ud(83d|e00)"):
        message.json(model)
    with pytest.raises(ArgumentTypeError, match=r"`it`: half a surrogate pair"):
        Message.of(message.json(plain))


class Color(StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (str | None, ["ada", None, "null", "", '"quoted"', "12", "{}"]),
        (bytes | None, [b"ada", None, b"null", b"\xff", b'"YQ=="']),
        (str | int, ["12", 12, "ada"]),
        (NewType("Name", str), ["ada", '"ada"']),
        (Annotated[str, "a name"], ["ada"]),
        (Literal["yes", "no"], ["yes"]),
        (Color, [Color.RED]),
    ],
)
async def test_what_one_handler_writes_for_a_type_another_reads_as_that_type(
    router, bus, kind, values
):
    async def answer(index: int):
        return values[index]

    router.add_handler("answer", answer, topic="ask", middlewares=[Reply()])
    async with router, Requester(bus) as requester:
        got = [await requester.request("ask", i, reply=kind) for i in range(len(values))]
    assert got == values


@event("row.changed")
@dataclass
class RowChanged(Generic[T]):
    row: T


@event("model.changed")
class ModelChanged(BaseModel, Generic[T]):
    row: T


@dataclass(slots=True)
@event("slotted")
@dataclass
class Slotted:
    row: int


@dataclass
class IntChanged(RowChanged[int]):
    note: str = field(default="")


@event("other")
@dataclass
class Other:
    row: Any


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (RowChanged[int], RowChanged[int](1)),
        (RowChanged[Reading], RowChanged(Reading(1.0))),
        (ModelChanged[int], ModelChanged[int](row=1)),
        (Slotted, Slotted(1)),
        (IntChanged, IntChanged(1, "a")),
    ],
)
async def test_a_class_made_from_an_event_is_that_event(router, bus, kind, value):
    got = []

    async def on_it(it: kind):
        got.append(it)

    async def on_other(other: Other):
        got.append(other)

    router.add_handler("it", on_it, topic="in")
    router.add_handler("other", on_other, topic="in")
    async with router:
        await bus.publish("in", Message.of(value), Message.of(Other(2)))
        await bus.join()
    assert sorted(got, key=lambda each: isinstance(each, Other)) == [value, Other(2)]


@pytest.mark.parametrize("header", ["ce_type", "ce-type", "cloudEvents_type"])
async def test_a_cloud_events_type_is_its_name(router, bus, header):
    got = []

    async def on_other(other: Other):
        got.append(other)

    async def on_slotted(slotted: Slotted):
        got.append(slotted)

    router.add_handler("one", on_other, topic="in")
    router.add_handler("both", by_type(on_other, on_slotted), topic="in")
    async with router:
        await bus.publish("in", Message('{"row": 1}', metadata={header: "slotted"}))
        await bus.join()
    assert got == [Slotted(1)]
