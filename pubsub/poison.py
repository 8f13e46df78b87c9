"""For tools and backends: which entries of a poison topic have been dealt with."""

from headrace.pubsub._poison import POISONED, RESOLVED, Mark, mark_of, read_mark, unmarked

__all__ = ["POISONED", "RESOLVED", "Mark", "mark_of", "read_mark", "unmarked"]
