"""A job's rows, and where their results lie. It is a temporary database, so memory does not grow with the rows."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator

from ferrule.base.errors import Error
from ferrule.batch.rows import Outcome, Row, Work, failure
from ferrule.server.errors import Refusal
from ferrule.server.transport import dumps

_TABLES = """
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, digest TEXT, custom_id BLOB, claim TEXT UNIQUE, prefix BLOB, fault BLOB, content BLOB
);
CREATE INDEX by_digest ON rows (digest);
CREATE INDEX by_prefix ON rows (prefix);
CREATE TABLE results (number INTEGER PRIMARY KEY, start INTEGER);
"""


class Ledger:
    def __init__(self, database: sqlite3.Connection, rows: Iterable[Row]) -> None:
        self._run = database.execute
        database.executescript(_TABLES)
        self.count = 0
        for row in rows:
            self._enter(row)
            self.count += 1

    def _enter(self, row: Row) -> None:
        fault = row.fault
        if not fault and (first := self._run("SELECT number FROM rows WHERE claim = ?", [row.claim]).fetchone()):
            fault = Refusal(400, f"Row {first[0]:,} already has {row.claim:.200}.", code="duplicate")
        name = row.number, hashlib.blake2b(row.content, digest_size=12).hexdigest(), dumps(row.custom_id)
        if fault:
            self._run(
                "INSERT INTO rows VALUES (?, ?, ?, NULL, NULL, ?, NULL)", (*name, failure(row.number, fault).json)
            )
        else:
            self._run("INSERT INTO rows VALUES (?, ?, ?, ?, ?, NULL, ?)", (*name, row.claim, row.prefix, row.content))

    def name(self, number: int) -> tuple[str, bytes]:
        """A row's digest, and its custom_id as JSON."""
        return self._run("SELECT digest, custom_id FROM rows WHERE number = ?", [number]).fetchone()

    def find(self, digest: str) -> Work | None:
        found = self._run("SELECT number, content FROM rows WHERE digest = ? AND fault IS NULL", [digest]).fetchone()
        return found and Work(*found)

    def faults(self) -> Iterator[Outcome]:
        return (
            Outcome(n, True, fault) for n, fault in self._run("SELECT number, fault FROM rows WHERE fault NOT NULL")
        )

    def pending(self) -> Iterator[Work]:
        """The rows that can run and have no result, with shared prefixes side by side."""
        query = """
            SELECT number, content FROM rows INDEXED BY by_prefix
            WHERE prefix NOT NULL AND number NOT IN (SELECT number FROM results) ORDER BY prefix, number
        """
        return map(Work._make, self._run(query))

    def has_result(self, number: int) -> bool:
        return bool(self._run("SELECT 1 FROM results WHERE number = ?", [number]).fetchone())

    def place(self, number: int, start: int) -> None:
        """Note at which byte a row's result begins."""
        self._run(
            "INSERT INTO results VALUES (?, ?) ON CONFLICT (number) DO UPDATE SET start = excluded.start",
            (number, start),
        )

    def places(self) -> Iterator[tuple[int, int]]:
        return self._run("SELECT number, start FROM results ORDER BY number")


@contextlib.contextmanager
def open_ledger(rows: Iterable[Row]) -> Iterator[Ledger]:
    try:
        with contextlib.closing(sqlite3.connect("")) as database:  # a file without a name, which a kill cannot leave
            yield Ledger(database, rows)
    except sqlite3.OperationalError as error:
        raise Error(f"The job's temporary copy of its input failed: {error}. TMPDIR chooses where it lies.") from error
