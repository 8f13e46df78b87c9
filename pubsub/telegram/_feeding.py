"""What feeding aiogram and python-telegram-bot have in common."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from traceback import format_exception
from typing import Any, TypeVar

from headrace import HeadraceError, Reject
from headrace.lowlevel import describe, handler_context
from headrace.pubsub.telegram._params import Params
from headrace.pubsub.telegram._publisher import TelegramPublisher, within_limits
from headrace.pubsub.telegram._refusals import Verdict

T = TypeVar("T")

CONCURRENCY = 100


@asynccontextmanager
async def handlers_publisher(token: str) -> AsyncIterator[TelegramPublisher]:
    """The running handler's publisher, or else one that only keeps the limits, in the spool."""
    context = handler_context()
    given: Any = context.info.publisher
    if isinstance(publisher := inspect.unwrap(given), TelegramPublisher):
        yield publisher
    else:
        async with TelegramPublisher(token, getattr(context.subscriber, "store", None)) as own:
            yield own


async def paced(
    publisher: TelegramPublisher,
    method: str,
    params: Params,
    request: Callable[[], Coroutine[Any, Any, T]],
) -> T:
    """Await a library's request on this event loop, when the publisher's limits allow it."""
    loop = asyncio.get_running_loop()
    return await within_limits(
        publisher,
        method,
        params,
        lambda: asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request(), loop)),
    )


def act_on(error: Exception, verdict: Verdict | None) -> None:
    """Raise what a handler's error means. `verdict` is None unless it is Telegram's refusal."""
    if verdict == "invalid":
        raise Reject(describe(error)) from error
    if verdict != "pointless":
        raise error
    handler_context().log.warning(
        "Telegram refused a call, so the update is not handled further", error=describe(error)
    )


@contextmanager
def without_token(token: str) -> Iterator[None]:
    """HTTP clients' errors quote their URL, and so the token. Raise a stand-in for those."""
    secret = token.partition(":")[2]
    try:
        yield
    except Exception as error:
        if secret in "".join(format_exception(error)):
            error.__cause__ = error.__context__ = None
        if secret not in "".join(format_exception(error)):
            raise
        kind = Reject if isinstance(error, Reject) else HeadraceError
        stand_in = kind(describe(error).replace(secret, "***"))
        raise stand_in.with_traceback(error.__traceback__) from None
