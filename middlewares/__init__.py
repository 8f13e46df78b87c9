"""Middleware: what goes around a handler's function. The first added is outermost."""

from headrace.middlewares._circuit_breaker import CircuitBreaker
from headrace.middlewares._correlation_id import CorrelationId
from headrace.middlewares._deduplicate import Deduplicate
from headrace.middlewares._duplicator import Duplicator
from headrace.middlewares._expire import Expire
from headrace.middlewares._filter import Filter
from headrace.middlewares._ignore_errors import IgnoreErrors
from headrace.middlewares._instant_ack import InstantAck
from headrace.middlewares._on_error import OnError
from headrace.middlewares._poison_queue import PoisonQueue
from headrace.middlewares._random_fail import RandomFail
from headrace.middlewares._reply import Reply
from headrace.middlewares._retry import Retry
from headrace.middlewares._slow_log import SlowLog, stage
from headrace.middlewares._throttle import Throttle
from headrace.middlewares._timeout import Timeout

__all__ = [
    "CircuitBreaker",
    "CorrelationId",
    "Deduplicate",
    "Duplicator",
    "Expire",
    "Filter",
    "IgnoreErrors",
    "InstantAck",
    "OnError",
    "PoisonQueue",
    "RandomFail",
    "Reply",
    "Retry",
    "SlowLog",
    "Throttle",
    "Timeout",
    "stage",
]
