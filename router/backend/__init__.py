"""For writing backends: the contract, the optional abilities, and what backends share."""

from headrace._blocking import when_blocking
from headrace._checks import check_subscription
from headrace._loops import on_shared_loop
from headrace._message import check_outgoing
from headrace._text import TEXT_ERRORS, decode_text, encode_text
from headrace._uuids import derived_uuid
from headrace.backend._abilities import (
    AttributesCrashes,
    Backlog,
    ChecksConnection,
    ChecksTopicNames,
    ChecksTopics,
    CommitsAtomically,
    CreatesStorage,
    DeclaresStorage,
    DelaysMessages,
    HandBack,
    HoldsLeases,
    KeepsSchedules,
    KeepsSpools,
    ListsStuckKeys,
    ListsTopics,
    MergesPublishes,
    NamesServer,
    NeedsOneProcess,
    PartitionsTopics,
    ReadsHistory,
    ReportsBacklog,
    ReportsStalls,
    SeekResult,
    SeeksGroups,
    SharesKeys,
    SharesWindow,
    StuckKey,
    TrimsTopics,
    WatchesFailures,
)
from headrace.backend._batching import Merger, in_chunks
from headrace.backend._contract import Publisher, Start, Subscriber, Subscription
from headrace.backend._lease import Lease
from headrace.backend._outages import keep_lease, release, retry
from headrace.backend._sharing import Share
from headrace.backend._store import Change, Records, Store
from headrace.backend._wrapping import PublisherWrapper, Wrapper

__all__ = [
    "TEXT_ERRORS",
    "AttributesCrashes",
    "Backlog",
    "Change",
    "ChecksConnection",
    "ChecksTopicNames",
    "ChecksTopics",
    "CommitsAtomically",
    "CreatesStorage",
    "DeclaresStorage",
    "DelaysMessages",
    "HandBack",
    "HoldsLeases",
    "KeepsSchedules",
    "KeepsSpools",
    "Lease",
    "ListsStuckKeys",
    "ListsTopics",
    "Merger",
    "MergesPublishes",
    "NamesServer",
    "NeedsOneProcess",
    "PartitionsTopics",
    "Publisher",
    "PublisherWrapper",
    "ReadsHistory",
    "Records",
    "ReportsBacklog",
    "ReportsStalls",
    "SeekResult",
    "SeeksGroups",
    "Share",
    "SharesKeys",
    "SharesWindow",
    "Start",
    "Store",
    "StuckKey",
    "Subscriber",
    "Subscription",
    "TrimsTopics",
    "WatchesFailures",
    "Wrapper",
    "check_outgoing",
    "check_subscription",
    "decode_text",
    "derived_uuid",
    "encode_text",
    "in_chunks",
    "keep_lease",
    "on_shared_loop",
    "release",
    "retry",
    "when_blocking",
]
