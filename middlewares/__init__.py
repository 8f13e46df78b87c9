"""Middleware: what goes around a handler's function. The first added is outermost."""

from headrace.middlewares._filter import Filter
from headrace.middlewares._poison_queue import PoisonQueue
from headrace.middlewares._retry import Retry
from headrace.middlewares._throttle import Throttle
from headrace.middlewares._timeout import Timeout

__all__ = ["Filter", "PoisonQueue", "Retry", "Throttle", "Timeout"]
