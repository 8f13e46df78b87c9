"""SQLite and Postgres as brokers, with a transactional outbox and inbox."""

from headrace.pubsub.sql._pubsub import PostgresPubSub, SqlitePubSub

__all__ = ["PostgresPubSub", "SqlitePubSub"]
