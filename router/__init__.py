"""A message router that loses nothing, keeps order by key and is fast untuned."""

from headrace._backoff import Backoff
from headrace._batches import in_batches
from headrace._consume import consume
from headrace._context import HandlerFunc, HandlerInfo, Middleware, current_handler
from headrace._errors import (
    BrokerError,
    CloseTimeoutError,
    HeadraceError,
    PublishError,
    Reject,
    RetryLater,
)
from headrace._handler import Handler
from headrace._message import Message
from headrace._observer import Observer
from headrace._processes import in_processes
from headrace._router import Router
from headrace.backend import Publisher, Subscriber, Subscription

__all__ = [
    "Backoff",
    "BrokerError",
    "CloseTimeoutError",
    "Handler",
    "HandlerFunc",
    "HandlerInfo",
    "HeadraceError",
    "Message",
    "Middleware",
    "Observer",
    "PublishError",
    "Publisher",
    "Reject",
    "RetryLater",
    "Router",
    "Subscriber",
    "Subscription",
    "consume",
    "current_handler",
    "in_batches",
    "in_processes",
]
