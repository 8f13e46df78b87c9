"""Two events as dataclasses and as Protobuf classes, and functions for worker processes."""

from dataclasses import dataclass

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from headrace import event

_FILE = """
name: "shop.proto" package: "shop"
message_type { name: "Placed"
  field { name: "order" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "cents" number: 2 type: TYPE_INT64 label: LABEL_OPTIONAL } }
message_type { name: "Paid"
  field { name: "order" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "cents" number: 2 type: TYPE_INT64 label: LABEL_OPTIONAL }
  nested_type { name: "Note"
    field { name: "text" number: 1 type: TYPE_STRING label: LABEL_REQUIRED } } }
"""
_pool = descriptor_pool.Default()
_pool.Add(text_format.Parse(_FILE, descriptor_pb2.FileDescriptorProto()))
PlacedPb, PaidPb, NotePb = (
    message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"shop.{name}"))
    for name in ("Placed", "Paid", "Paid.Note")
)
event("order.placed", key="order")(PlacedPb)
event("order.paid", key="order")(PaidPb)


@event("order.placed", key="order")
@dataclass
class Placed:
    order: str
    cents: int


@event("order.paid", key="order")
@dataclass
class Paid:
    order: str
    cents: int


def pay(placed: Placed):
    return Paid(placed.order, placed.cents)


def pay_pb(placed: PlacedPb):
    return PaidPb(order=placed.order, cents=placed.cents)
