"""Backends. Each is imported from its own module, since each needs its own extra."""

from headrace.pubsub._schemes import PubSub, from_url

__all__ = ["PubSub", "from_url"]
