"""One queue's `Rows` in SQL, for the length of one transaction.

The queue is locked meanwhile, so reads are made together and writes are sent with the commit. SQL
can only rank a row by counting those before it. So a set is cut into blocks whose sizes are kept,
and only one block is counted.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from operator import itemgetter
from typing import Any

import msgspec

from headrace import BrokerError
from headrace.backend import decode_text, encode_text
from headrace.jobs._entries import COUNTED_SETS, VERSION, JobEntry, QueueEntry
from headrace.jobs._order import turn_numbers
from headrace.jobs._store import TOO_NEW, Command

_BLOCK = 512  # A block is halved when it reaches twice this.
_COMMANDS_ON_A_JOB = frozenset(
    {"claim", "progress", "finish", "fail", "postpone", "hand_back", "release", "cancel", "read"}
    | {"receive", "notified", "keep_notifying", "last_notified"}
)
# The queue, the first ready jobs, and the values that are known to be needed.
_OPENING = """
    SELECT :now, changes,
        (SELECT seq FROM {job_inbox} WHERE queue = :queue ORDER BY seq LIMIT 1),
        state, name, CAST(NULL AS text), name
    FROM (SELECT 1) AS one LEFT JOIN {job_queues} ON name = :queue
    UNION ALL SELECT NULL, NULL, NULL, (SELECT value FROM {jobs} WHERE digest = entry), id, sort,
        (SELECT value FROM {jobs} WHERE digest = request AND :per_owner = 0)
    FROM (SELECT * FROM {job_sets} WHERE name = :ready ORDER BY sort LIMIT :most) AS ready
    UNION ALL SELECT NULL, NULL, NULL, value, digest, NULL, NULL
    FROM {jobs} WHERE digest = ANY_BYTES(:digests)"""
_FIRST = """SELECT sort, id FROM {job_sets} WHERE name = :name AND sort < :before
            ORDER BY sort %s LIMIT :most"""

_decode: defaultdict[str, Callable[[bytes], Any]] = defaultdict(
    lambda: msgspec.json.decode, job=msgspec.json.Decoder(JobEntry).decode
)


class _State(QueueEntry):
    """`blocks` has, for each counted set, each block's first sort and its size."""

    blocks: dict[str, list[list[Any]]] = msgspec.field(default_factory=dict)


class SqlRows:
    """Reads what `commands` are known to need. Call `save` before the transaction ends.

    Attributes:
        now: The database's time.
        changes: The number of the last transaction that had events.
        has_inbox: Whether any submission waits in the inbox.
    """

    def __init__(self, sql: Any, queue: str, commands: Sequence[Command]) -> None:
        self._sql, self._name = sql, encode_text(queue)
        self._values: dict[tuple[str, str], Any] = {}
        self._changed: set[tuple[str, str]] = set()
        self._added: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._removed: defaultdict[str, set[str]] = defaultdict(set)
        # The ends of sets as they are stored, each with how many rows were asked for.
        self._ends: defaultdict[str, dict[tuple[str, bool], tuple[int, list[Any]]]]
        self._ends = defaultdict(dict)
        takes = [command for command in commands if command[0] == "take"]
        named = [("job", each[1]) for each in commands if each[0] in _COMMANDS_ON_A_JOB]
        wanted = self._unread(named + turn_numbers(0, ""))
        rows = sql(
            _OPENING,
            queue=self._name,
            ready=digest_of(self._name, "set", "ready"),
            most=(most := sum(take[4] for take in takes)),
            # With a limit for each owner, most of the ready jobs may not be taken.
            per_owner=max((take[5] for take in takes), default=0),
            digests=list(wanted),
        )
        [(now, changes, first_in_inbox, state)] = [row[:4] for row in rows if row[0] is not None]
        self.now, self.changes = round(now * 1000), changes or 0
        self.has_inbox = first_in_inbox is not None
        self._state = msgspec.json.decode(state or b"{}", type=_State)
        if self._state.version > VERSION:
            raise BrokerError(TOO_NEW, permanent=True)
        self.queue: QueueEntry = self._state
        self._blocks = {n: self._state.blocks.setdefault(n, [["", 0]]) for n in COUNTED_SETS}
        self._saved = self.changes, msgspec.json.encode(self._state)
        ready = []
        for *_, value, name, sort, request in (row for row in rows if row[0] is None):
            if sort is None:
                self._read(wanted[name], value)
            else:
                ready.append((sort, job_id := decode_text(name)))
                self._read(("job", job_id), value)
                self._read(("request", job_id), request)
        self._ends["ready"]["~", False] = most, ready

    def get(self, kind: str, name: str) -> Any:
        if (key := (kind, name)) not in self._values:
            self.load([key])
        return self._values[key]

    def put(self, kind: str, name: str, value: object) -> None:
        self._values[kind, name] = value
        self._changed.add((kind, name))

    def load(self, keys: Iterable[tuple[str, str]]) -> None:
        if wanted := self._unread(keys):
            query = "SELECT digest, value FROM {jobs} WHERE digest = ANY_BYTES(:digests)"
            for digest, value in self._sql(query, digests=list(wanted)):
                self._read(wanted[digest], value)

    def add(self, name: str, sort: str, job_id: str) -> None:
        self._added[name][sort] = job_id
        if name in self._blocks:
            self._blocks[name][self._block_of(name, sort)][1] += 1

    def remove(self, name: str, sort: str) -> None:
        if self._added[name].pop(sort, None) is None:
            self._removed[name].add(sort)
        if name in self._blocks:
            self._blocks[name][self._block_of(name, sort)][1] -= 1

    def first(self, name: str, count: int, before: str, reverse: bool) -> list[str]:
        removed = self._removed[name]
        asked, stored = self._ends[name].get((before, reverse), (0, []))
        if asked < (most := count + len(removed)) and len(stored) == asked:
            query, digest = (
                _FIRST % ("DESC" if reverse else "ASC"),
                digest_of(self._name, "set", name),
            )
            rows = self._sql(query, name=digest, before=before, most=most)
            stored = [(sort, decode_text(job_id)) for sort, job_id in rows]
            self._ends[name][before, reverse] = most, stored
        found = [row for row in stored if row[0] not in removed]
        found += [row for row in self._added[name].items() if row[0] < before]
        return [job_id for _, job_id in sorted(found, reverse=reverse)[:count]]

    def rank(self, name: str, sort: str) -> int:
        before, first, within = 0, "", None
        if blocks := self._blocks.get(name):
            index = self._block_of(name, sort)
            before, (first, within) = sum(size for _, size in blocks[:index]), blocks[index]
        if within is None or (within and sort != "~"):
            self._write_sets([name])
            # The order makes Postgres choose the index, whatever its statistics say.
            [(within,)] = self._sql(
                """SELECT count(*) FROM (SELECT 1 FROM {job_sets}
                   WHERE name = :name AND sort >= :first AND sort < :sort ORDER BY sort) AS s""",
                name=digest_of(self._name, "set", name),
                first=first,
                sort=sort,
            )
        return int(before + within)

    def save(self) -> None:
        """Write what has changed."""
        self._write_sets(self._added.keys() | self._removed.keys())
        self._state.blocks = {name: self._recut(name) for name in self._blocks}
        rows = [(digest_of(self._name, *key), self._values[key]) for key in self._changed]
        kept = [(digest, msgspec.json.encode(value)) for digest, value in rows if value is not None]
        replacing = "ON CONFLICT (digest) DO UPDATE SET value = excluded.value"
        self._sql.insert("jobs", "digest, value", kept, replacing, queue=self._name)
        if gone := [digest for digest, value in rows if value is None]:
            self._sql.defer("DELETE FROM {jobs} WHERE digest = ANY_BYTES(:gone)", gone=gone)
        if (self.changes, state := msgspec.json.encode(self._state)) != self._saved:
            self._sql.defer(
                """INSERT INTO {job_queues} (name, changes, state) VALUES (:queue, :change, :state)
                   ON CONFLICT (name) DO UPDATE SET changes = :change, state = :state""",
                queue=self._name,
                change=self.changes,
                state=state,
            )

    def _unread(self, keys: Iterable[tuple[str, str]]) -> dict[bytes, tuple[str, str]]:
        """Those that have not been read, by digest. Until they are, they count as missing."""
        wanted = {digest_of(self._name, *key): key for key in keys if key not in self._values}
        self._values |= dict.fromkeys(wanted.values())
        return wanted

    def _read(self, key: tuple[str, str], value: bytes | None) -> None:
        if value is not None:
            self._values[key] = _decode[key[0]](value)

    def _block_of(self, name: str, sort: str) -> int:
        return bisect_right(self._blocks[name], sort, key=itemgetter(0)) - 1

    def _recut(self, name: str) -> list[list[Any]]:
        blocks: list[list[Any]] = []
        for first, size in self._blocks[name]:
            if blocks and blocks[-1][1] + size <= _BLOCK:
                blocks[-1][1] += size
                continue
            blocks.append(block := [first, size])
            while block[1] >= 2 * _BLOCK:
                [(middle,)] = self._sql(
                    f"""SELECT sort FROM {{job_sets}} WHERE name = :name AND sort >= :first
                        ORDER BY sort LIMIT 1 OFFSET {_BLOCK}""",
                    name=digest_of(self._name, "set", name),
                    first=block[0],
                )
                rest, block[1] = block[1] - _BLOCK, _BLOCK
                blocks.append(block := [middle, rest])
        return blocks

    def _write_sets(self, names: Iterable[str]) -> None:
        added, removed = [], list[tuple[bytes, str]]()
        for name in names:
            digest = digest_of(self._name, "set", name)
            removed += [(digest, sort) for sort in self._removed.pop(name, ())]
            for sort, job_id in self._added.pop(name, {}).items():
                kinds = ("job", "request") if name == "ready" else (None, None)
                links = [kind and digest_of(self._name, kind, job_id) for kind in kinds]
                added.append((digest, sort, encode_text(job_id), *links))
            self._ends.pop(name, None)
        self._sql.delete("job_sets", "name, sort", removed)
        self._sql.insert("job_sets", "name, sort, id, entry, request", added)


def digest_of(queue: bytes, kind: str, name: str) -> bytes:
    """The name under which a value or a set is stored."""
    whole = b"%d:%b%b:%b" % (len(queue), queue, kind.encode(), encode_text(name))
    return blake2b(whole, digest_size=16).digest()
