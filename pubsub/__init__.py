"""Backends. Each is imported from its own module, since each needs its own extra."""

from headrace.pubsub._url import from_url

__all__ = ["from_url"]
