"""A message router that loses nothing, keeps order by key and is fast untuned."""

from headrace._backoff import Backoff
from headrace._blocking import blocking
from headrace._blueprint import Blueprint
from headrace._calling.batches import in_batches
from headrace._calling.by_type import by_type
from headrace._calling.processes import in_processes
from headrace._calling.signature import Depends
from headrace._codec import Codec
from headrace._consume import consume
from headrace._context import HandlerFunc, Middleware, current_handler
from headrace._errors import (
    AlreadyHandled,
    ArgumentError,
    ArgumentTypeError,
    BrokerError,
    CloseTimeoutError,
    EarlierError,
    HeadraceError,
    LifecycleError,
    Limited,
    MissingExtraError,
    Reject,
    RemoteError,
    RetryLater,
)
from headrace._events import event
from headrace._handler import Handler, HandlerStats
from headrace._message import Message
from headrace._observer import HandlerInfo, HandlerState, Observer
from headrace._requester import Requester
from headrace._router import Router
from headrace._steps import step
from headrace.backend._contract import Publisher, PublishError, Subscriber, Subscription

__all__ = [
    "AlreadyHandled",
    "ArgumentError",
    "ArgumentTypeError",
    "Backoff",
    "Blueprint",
    "BrokerError",
    "CloseTimeoutError",
    "Codec",
    "Depends",
    "EarlierError",
    "Handler",
    "HandlerFunc",
    "HandlerInfo",
    "HandlerState",
    "HandlerStats",
    "HeadraceError",
    "LifecycleError",
    "Limited",
    "Message",
    "Middleware",
    "MissingExtraError",
    "Observer",
    "PublishError",
    "Publisher",
    "Reject",
    "RemoteError",
    "Requester",
    "RetryLater",
    "Router",
    "Subscriber",
    "Subscription",
    "blocking",
    "by_type",
    "consume",
    "current_handler",
    "event",
    "in_batches",
    "in_processes",
    "step",
]
