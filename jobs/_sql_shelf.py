"""One queue's rows, as a `Shelf` for the length of one transaction.

Writes are gathered, so that many steps share a few statements. SQL can only rank a row by counting
those before it. So a set is cut into blocks whose sizes are kept, and only one block is counted.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import blake2b
from operator import itemgetter
from typing import Any, Generic, TypeVar

import msgspec

from headrace.jobs._entries import COUNTED_SETS, JobEntry, QueueEntry
from headrace.jobs._line import Table
from headrace.jobs._store import Step

T = TypeVar("T")
Sql = Callable[..., list[tuple[Any, ...]]]

_BLOCK = 512  # A block is halved when it reaches twice this.
_ROW_COUNTS = (64, 16, 4, 1)  # Few forms of each statement, so that they stay prepared.
_STEPS_ON_A_JOB = frozenset({"create", "admit", "claim", "finish", "release", "read", "told"})


class _State(QueueEntry):
    """`blocks` has, for each counted set, each block's first sort and its size."""

    blocks: dict[str, list[list[Any]]] = msgspec.field(default_factory=dict)


class SqlShelf:
    """Call `save` before the transaction ends.

    Attributes:
        now: The database's time.
        changes: The number of the last transaction that had events.
    """

    def __init__(self, sql: Sql, queue: str) -> None:
        self._sql, self._name = sql, raw(queue)
        [(now, changes, state)] = sql(
            "SELECT :now, changes, state FROM (SELECT 1) AS one "
            "LEFT JOIN {job_queues} ON name = :queue",
            queue=self._name,
        )
        self.now, self.changes = round(now * 1000), changes or 0
        self._state = msgspec.json.decode(state or b"{}", type=_State)
        self._blocks = {n: self._state.blocks.setdefault(n, [["", 0]]) for n in COUNTED_SETS}
        self._saved = self.changes, msgspec.json.encode(self._state)
        self.queue: QueueEntry = self._state
        self._jobs = _Rows(sql, partial(self._digest, "job"), JobEntry)
        self._requests = _Rows(sql, partial(self._digest, "request"), str)
        self._results = _Rows(sql, partial(self._digest, "result"), str)
        self._numbers = _Rows(sql, partial(self._digest, "number"), int)
        self.jobs: Table[JobEntry] = self._jobs
        self.requests: Table[str] = self._requests
        self.results: Table[str] = self._results
        self.numbers: Table[int] = self._numbers
        self._added: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._removed: defaultdict[str, set[str]] = defaultdict(set)
        self._empty: set[str] = set()

    def read_ahead(self, steps: Sequence[Step]) -> None:
        """Read together the rows that the steps would read one by one."""
        self._jobs.load(step[1] for step in steps if step[0] in _STEPS_ON_A_JOB)
        ids = [each for step in steps if step[0] == "check_messages" for each in step[1]]
        ids += [step[1] for step in steps if step[0] == "release"]
        self._numbers.load(f"message:{job_id}" for job_id in ids)

    def add(self, name: str, sort: str, job_id: str) -> None:
        self._added[name][sort] = job_id
        self._empty.discard(name)
        if name in self._blocks:
            self._blocks[name][self._block_of(name, sort)][1] += 1

    def remove(self, name: str, sort: str) -> None:
        if self._added[name].pop(sort, None) is None:
            self._removed[name].add(sort)
        if name in self._blocks:
            self._blocks[name][self._block_of(name, sort)][1] -= 1

    def first(self, name: str, count: int, *, reverse: bool = False) -> list[JobEntry]:
        if name in self._empty:
            return []
        self._write_sets([name])
        rows = self._sql(
            f"""SELECT id FROM {{job_sets}} WHERE name = :name
                ORDER BY sort {"DESC" if reverse else "ASC"} LIMIT :most""",
            name=self._digest("set", name),
            most=count,
        )
        if not (ids := [bytes(job_id).decode() for (job_id,) in rows]):
            self._empty.add(name)
        self._jobs.load(ids)
        if name in ("ready", "ended"):
            self._requests.load(ids)
        return [job for job in map(self._jobs.get, ids) if job is not None]

    def rank(self, name: str, sort: str) -> int:
        blocks, index = self._blocks[name], self._block_of(name, sort)
        before, (first, within) = sum(size for _, size in blocks[:index]), blocks[index]
        if within and sort != "~":
            self._write_sets([name])
            # The order makes Postgres choose the index, whatever its statistics say.
            [(within,)] = self._sql(
                """SELECT count(*) FROM (SELECT 1 FROM {job_sets}
                   WHERE name = :name AND sort >= :first AND sort < :sort ORDER BY sort) AS s""",
                name=self._digest("set", name),
                first=first,
                sort=sort,
            )
        return int(before + within)

    def save(self) -> None:
        """Write what has changed."""
        self._write_sets(self._added.keys() | self._removed.keys())
        self._state.blocks = {name: self._recut(name) for name in self._blocks}
        tables = (self._jobs, self._requests, self._results, self._numbers)
        rows = [row for table in tables for row in table.changed()]
        _for_rows(
            self._sql,
            """INSERT INTO {jobs} (digest, queue, value) VALUES %s
               ON CONFLICT (digest) DO UPDATE SET value = excluded.value""",
            [(digest, self._name, value) for digest, value in rows if value is not None],
        )
        gone = [(digest,) for digest, value in rows if value is None]
        _for_rows(self._sql, "DELETE FROM {jobs} WHERE digest IN (%s)", gone)
        if (self.changes, state := msgspec.json.encode(self._state)) != self._saved:
            self._sql(
                """INSERT INTO {job_queues} (name, changes, state) VALUES (:queue, :change, :state)
                   ON CONFLICT (name) DO UPDATE SET changes = :change, state = :state""",
                queue=self._name,
                change=self.changes,
                state=state,
            )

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
                    name=self._digest("set", name),
                    first=block[0],
                )
                rest, block[1] = block[1] - _BLOCK, _BLOCK
                blocks.append(block := [middle, rest])
        return blocks

    def _write_sets(self, names: Iterable[str]) -> None:
        added = []
        for name in names:
            digest = self._digest("set", name)
            deletion = "DELETE FROM {job_sets} WHERE name = :name AND sort IN (%s)"
            sorts = [(sort,) for sort in self._removed.pop(name, ())]
            _for_rows(partial(self._sql, name=digest), deletion, sorts)
            added += [(digest, sort, raw(each)) for sort, each in self._added.pop(name, {}).items()]
        _for_rows(self._sql, "INSERT INTO {job_sets} (name, sort, id) VALUES %s", added)

    def _digest(self, kind: str, name: str) -> bytes:
        whole = b"%d:%b%b:%b" % (len(self._name), self._name, kind.encode(), raw(name))
        return blake2b(whole, digest_size=16).digest()


class _Rows(Generic[T]):
    """A `Table` of values that are stored as JSON."""

    def __init__(self, sql: Sql, digest: Callable[[str], bytes], kind: type[T]) -> None:
        self._sql, self._digest, self._kind = sql, digest, kind
        self._known: dict[str, T | None] = {}
        self._changed: set[str] = set()

    def load(self, names: Iterable[str]) -> None:
        wanted = {self._digest(name): name for name in names if name not in self._known}
        self._known |= dict.fromkeys(wanted.values())
        query = "SELECT digest, value FROM {jobs} WHERE digest IN (%s)"
        for digest, value in _for_rows(self._sql, query, [(digest,) for digest in wanted]):
            self._known[wanted[bytes(digest)]] = msgspec.json.decode(value, type=self._kind)

    def get(self, name: str) -> T | None:
        if name not in self._known:
            self.load([name])
        return self._known[name]

    def __setitem__(self, name: str, value: T | None) -> None:
        self._known[name] = value
        self._changed.add(name)

    def pop(self, name: str, _default: None) -> None:
        self[name] = None

    def changed(self) -> list[tuple[bytes, bytes | None]]:
        values = ((self._digest(name), self._known[name]) for name in self._changed)
        return [(d, None if value is None else msgspec.json.encode(value)) for d, value in values]


def raw(text: str) -> bytes:
    """Any text as bytes."""
    return text.encode("utf-8", "surrogatepass")


def _for_rows(sql: Sql, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Run a statement with the rows in the place of its `%s`, and give what it returns."""
    found, done = [], 0
    for count in _ROW_COUNTS:
        while len(rows) - done >= count:
            cells = [cell for row in rows[done : done + count] for cell in row]
            values = {f"v{number}": cell for number, cell in enumerate(cells)}
            form = ":%s" if len(rows[0]) == 1 else f"({', '.join([':%s'] * len(rows[0]))})"
            found += sql(statement % (", ".join([form] * count) % tuple(values)), **values)
            done += count
    return found
