"""What the services say to each other. The events of one order share a key, and so keep order."""

from dataclasses import dataclass

from headrace import event


@event("order.placed", key="order_id")
@dataclass
class OrderPlaced:
    order_id: int
    item: str
    count: int


@event("payment.offered", key="order_id")
@dataclass
class PaymentOffered:
    order_id: int
    card: str  # the payment provider's token, never a card's number


@event("payment.due", key="order_id")
@dataclass
class PaymentDue:
    order_id: int


@event("order.paid", key="order_id")
@dataclass
class OrderPaid:
    order_id: int
    email: str


@event("order.cancelled", key="order_id")
@dataclass
class OrderCancelled:
    order_id: int
    item: str
    count: int
    email: str


@dataclass
class Stock:
    """The reply to an item's name on `stock.check`."""

    available: int
