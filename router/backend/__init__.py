"""For writing backends: the contract, the optional abilities, and what backends share.

A backend has an ability by having that protocol's members. A protocol that has been released never
gains a member: a new need gets a new protocol.
"""

from headrace._blocking import when_blocking
from headrace._checks import check_subscription
from headrace._loops import on_shared_loop
from headrace._message import check_outgoing
from headrace._text import TEXT_ERRORS, decode_text, encode_text
from headrace._uuids import derived_uuid
from headrace.backend._batching import Merger, in_chunks
from headrace.backend._connecting import (
    ChecksConnection,
    ChecksTopicNames,
    ChecksTopics,
    CreatesStorage,
)
from headrace.backend._consuming import (
    AttributesCrashes,
    CommitsAtomically,
    HandBack,
    HoldsLeases,
    SharesKeys,
    SharesWindow,
)
from headrace.backend._contract import Publisher, Start, Subscriber, Subscription
from headrace.backend._lease import Lease
from headrace.backend._limiter import Grant, Limit, Limiter
from headrace.backend._local_store import LocalStore
from headrace.backend._operating import (
    Backlog,
    CopiesGroups,
    ListsDelayed,
    ListsStuckKeys,
    ListsTopics,
    ReadsHistory,
    ReportsBacklog,
    SeekResult,
    SeeksGroups,
    StuckKey,
)
from headrace.backend._outages import keep_lease, release, retry
from headrace.backend._publishing import DelaysMessages, PartitionsTopics, TrimsTopics
from headrace.backend._reservations import Reservation, Use, Verdict
from headrace.backend._sharing import Share
from headrace.backend._store import Change, Records, Store
from headrace.backend._store_link import StoreLink, link_store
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
    "CopiesGroups",
    "CreatesStorage",
    "DelaysMessages",
    "Grant",
    "HandBack",
    "HoldsLeases",
    "Lease",
    "Limit",
    "Limiter",
    "ListsDelayed",
    "ListsStuckKeys",
    "ListsTopics",
    "LocalStore",
    "Merger",
    "PartitionsTopics",
    "Publisher",
    "PublisherWrapper",
    "ReadsHistory",
    "Records",
    "ReportsBacklog",
    "Reservation",
    "SeekResult",
    "SeeksGroups",
    "Share",
    "SharesKeys",
    "SharesWindow",
    "Start",
    "Store",
    "StoreLink",
    "StuckKey",
    "Subscriber",
    "Subscription",
    "TrimsTopics",
    "Use",
    "Verdict",
    "Wrapper",
    "check_outgoing",
    "check_subscription",
    "decode_text",
    "derived_uuid",
    "encode_text",
    "in_chunks",
    "keep_lease",
    "link_store",
    "on_shared_loop",
    "release",
    "retry",
    "when_blocking",
]
