"""Abilities that are being removed."""

from typing import Protocol, runtime_checkable

from headrace.backend._wrapping import ability


@ability
@runtime_checkable
class MergesPublishes(Protocol):
    """A publisher for which the outputs of many inputs may share one call.

    Any other is called once an input, concurrently.
    """

    merges_publishes: bool


@ability
@runtime_checkable
class NamesServer(Protocol):
    """A backend that says where it connects, for traces.

    Attributes:
        server_address: The first server's `host:port`, or a name or path. It holds no secret.
    """

    server_address: str


@ability
@runtime_checkable
class NeedsOneProcess(Protocol):
    """A backend that several processes may be unable to share.

    Attributes:
        needs_one_process: What goes wrong if they try, as a sentence for a warning; or None.
    """

    needs_one_process: str | None
