"""ROS 2's SQLite files."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rangeseg.common.errors import UserError
from rangeseg.dataset.bags.storage import Message, Storage, Topic

MAGIC = b"SQLite format 3\0"
NEXT = "SELECT id, topic_id, timestamp, data FROM messages WHERE id > ? ORDER BY id LIMIT 1"


class SqliteFile(Storage):
    """A ROS 2 SQLite file, with a table of topics and one of messages. It is only ever read."""

    ends_within_page = False

    def _connect(self) -> sqlite3.Connection:
        # A recorder that was killed leaves its last messages in a log beside the file.
        mode = "mode=ro" if self._log.exists() else "immutable=1"
        database = sqlite3.connect(f"{self.path.resolve().as_uri()}?{mode}", uri=True)
        # This lets SQLite open a file that has fewer pages than its header says.
        database.execute("PRAGMA writable_schema = ON")
        return database

    @property
    def _log(self) -> Path:
        return self.path.with_name(f"{self.path.name}-wal")

    def read_index(self) -> Counter[int] | None:
        with self.path.open("rb") as file:
            header = file.read(32)
        if not header.startswith(MAGIC):
            raise UserError(f"{self.path} is no SQLite file.")
        page = int.from_bytes(header[16:18], "big")
        page = 65536 if page == 1 else page
        size = self.path.stat().st_size
        lacks_pages = size < page * int.from_bytes(header[28:32], "big")
        self.ends_within_page = size % page > 0
        self.cut_short = lacks_pages or (self._log.exists() and self._log.stat().st_size > 0)
        with closing(self._connect()) as database:
            topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self.channels = {channel: Topic(*rest) for channel, *rest in topics}
            if self.cut_short:
                return None
            counts = database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id")
            return Counter(dict(counts))

    def messages(self) -> Iterator[Message]:
        held = None
        for message in self._rows():
            if held:
                yield held
            held = message
        # SQLite fills half a page up with zeros, so a last message that ends in them is in doubt.
        if held and not (self.ends_within_page and held.data[-1:] == b"\0"):
            yield held

    def _rows(self) -> Iterator[Message]:
        """Yield the messages by one query each, as a cursor would lose a cut file's last row."""
        with closing(self._connect()) as database:
            row_id = -1
            try:
                while row := database.execute(NEXT, (row_id,)).fetchone():
                    row_id, channel, recorded, data = row
                    yield Message(channel, recorded, memoryview(data or b""), (row_id, 0))
            except sqlite3.DatabaseError:
                if not self.cut_short:
                    raise

    def fetch(self, place: tuple[int, int]) -> memoryview:
        with closing(self._connect()) as database:
            return memoryview(database.execute(NEXT, (place[0] - 1,)).fetchone()[3])
