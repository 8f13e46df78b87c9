"""Sending several statements to Postgres in one write and one round trip.

psycopg's own pipeline writes each statement to the socket by itself, and cannot give the rows of
two without a cursor for each. So this drives libpq's pipeline mode through `psycopg.pq`.
"""

import selectors
from collections.abc import Iterator, Sequence

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult

from headrace.backend import decode_text
from headrace.pubsub.sql._driver import Row

Statement = tuple[str, Sequence[object] | None]
"""Its text, and the values of $1, $2 and so on. With None, it is not worth preparing."""

_MOST_PREPARED = 300
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither needs closing.


class Pipeline:
    """Takes over a session. After a `psycopg.Error`, close that."""

    def __init__(self, session: psycopg.Connection[Row], *, prepares: bool) -> None:
        self._wire, self._adapter = session.pgconn, Transformer(session)
        self._prepared: dict[object, bytes] = {}
        self._most_prepared = _MOST_PREPARED * prepares
        self._selector = _Selector()
        self._socket = self._selector.register(self._wire.socket, selectors.EVENT_READ).fd
        self._wire.enter_pipeline_mode()

    def run(self, statements: Sequence[Statement]) -> Iterator[list[Row]]:
        """Each statement's rows. The iterator raises in place of one that failed."""
        is_wanted = []
        for text, values in statements:
            is_wanted += [False, True] if self._add(text.encode(), values) else [True]
        self._wire.pipeline_sync()
        while self._wire.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)
        return self._rows_of(self._results(), is_wanted)

    def _add(self, text: bytes, values: Sequence[object] | None) -> bool:
        """Returns whether it has to be prepared first, which gives a result of its own."""
        wire, adapter = self._wire, self._adapter
        dumped = adapter.dump_sequence(values or (), list(map(_format_of, values or ())))
        types, formats = adapter.types, adapter.formats
        name = self._prepared.get((text, types))
        has_room = len(self._prepared) < self._most_prepared
        if is_new := name is None and values is not None and has_room:
            name = self._prepared[text, types] = b"headrace_%d" % len(self._prepared)
            wire.send_prepare(name, text, types)
        if name is None:
            wire.send_query_params(text, dumped, types, formats, Format.BINARY)
        else:
            wire.send_query_prepared(name, dumped, formats, Format.BINARY)
        return is_new

    def _results(self) -> list[PGresult]:
        wire, results = self._wire, list[PGresult]()
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            if wire.status == psycopg.pq.ConnStatus.BAD:
                raise psycopg.OperationalError("the connection is lost")
            if wire.is_busy():
                try:
                    self._wait()
                except psycopg.OperationalError:  # The server may have said why it hung up.
                    list(self._rows_of(results, [False] * len(results)))
                    raise
            elif (result := wire.get_result()) is not None:
                results.append(result)
        return results

    def _wait(self) -> None:
        self._selector.select()
        self._wire.consume_input()

    def _rows_of(self, results: list[PGresult], is_wanted: list[bool]) -> Iterator[list[Row]]:
        for result, wanted in zip(results, [*is_wanted, False], strict=False):
            if result.status == ExecStatus.FATAL_ERROR:
                raise _error_of(result)
            if wanted and result.ntuples:
                self._adapter.set_pgresult(result)
                rows = self._adapter.load_rows(0, result.ntuples, tuple)
                self._adapter.set_pgresult(None)
                yield rows
            elif wanted:
                yield []


def _format_of(value: object) -> PyFormat:
    is_bytes = isinstance(value, list) and any(isinstance(v, bytes) for v in value)
    return PyFormat.BINARY if is_bytes else PyFormat.AUTO


def _error_of(result: PGresult) -> psycopg.Error:
    reason = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    code = result.error_field(DiagnosticField.SQLSTATE) or b""
    try:
        kind = psycopg.errors.lookup(code.decode())
    except KeyError:
        kind = psycopg.OperationalError
    return kind(decode_text(reason))
