"""For writing backends: the contract, the optional abilities, and what backends share."""

from headrace._blocking import when_blocking
from headrace._checks import check_subscription
from headrace._loops import on_shared_loop
from headrace._message import check_outgoing
from headrace._uuids import derived_uuid
from headrace.backend._abilities import (
    AttributesCrashes,
    Backlog,
    ChecksConnection,
    ChecksTopicNames,
    ChecksTopics,
    CommitsAtomically,
    DeclaresStorage,
    DelaysMessages,
    HandBack,
    HoldsLeases,
    KeepsSchedules,
    KeepsSpools,
    ListsTopics,
    MergesPublishes,
    NamesServer,
    PartitionsTopics,
    ReadsHistory,
    ReportsBacklog,
    ReportsStalls,
    SharesKeys,
    SharesWindow,
    TrimsTopics,
    WatchesFailures,
)
from headrace.backend._batching import Merger
from headrace.backend._contract import Publisher, Start, Subscriber, Subscription
from headrace.backend._outages import keep_lease, release, retry
from headrace.backend._wrapping import PublisherWrapper

__all__ = [
    "AttributesCrashes",
    "Backlog",
    "ChecksConnection",
    "ChecksTopicNames",
    "ChecksTopics",
    "CommitsAtomically",
    "DeclaresStorage",
    "DelaysMessages",
    "HandBack",
    "HoldsLeases",
    "KeepsSchedules",
    "KeepsSpools",
    "ListsTopics",
    "Merger",
    "MergesPublishes",
    "NamesServer",
    "PartitionsTopics",
    "Publisher",
    "PublisherWrapper",
    "ReadsHistory",
    "ReportsBacklog",
    "ReportsStalls",
    "SharesKeys",
    "SharesWindow",
    "Start",
    "Subscriber",
    "Subscription",
    "TrimsTopics",
    "WatchesFailures",
    "check_outgoing",
    "check_subscription",
    "derived_uuid",
    "keep_lease",
    "on_shared_loop",
    "release",
    "retry",
    "when_blocking",
]
