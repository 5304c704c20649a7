"""MCAP files, with the messages of ROS 1 or of ROS 2."""

import zlib
from collections import Counter
from pathlib import Path

from rangeseg.common.errors import UserError
from rangeseg.dataset.bags.storage import ChunkedFile, Message, Source, Topic, decompressed

MAGIC = b"\x89MCAP0\r\n"
FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, STATISTICS = 2, 3, 4, 5, 6, 11
# Up to the end of the file: where the summary starts, one more position, a checksum and the magic.
FOOTER_BYTES = 8 + 8 + 4 + len(MAGIC)
# In the statistics, the totals and times before the counts of the channels.
TOTALS_BYTES = 42


class McapFile(ChunkedFile):
    """An MCAP file. A complete one ends with its magic, and usually has a summary before that."""

    first_record = len(MAGIC)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.types: dict[int, str] = {}  # by the id of the schema
        self.counts: Counter[int] = Counter()

    def read_index(self) -> Counter[int] | None:
        with self.path.open("rb") as file:
            source = Source(file)
            if source.up_to(len(MAGIC)) != MAGIC:
                raise UserError(f"{self.path} is no MCAP file.")
            source.position = max(len(MAGIC), source.size - FOOTER_BYTES)
            footer = bytes(source.up_to(FOOTER_BYTES))
            self.cut_short = not footer.endswith(MAGIC)
            source.position = int.from_bytes(footer[:8], "little")
            if self.cut_short or not source.position:
                return None
            while source.left > 0:
                self.read_record(source)
        # A summary may leave out any of its parts.
        known = all(i in self.channels and self.channels[i].type for i in self.counts)
        return self.counts if self.counts and known else None

    def read_record(self, source: Source) -> Message | memoryview | None:
        kind, length = source.number(1), source.number(8)
        if kind == CHUNK:
            return self._chunk(Source(source.up_to(length)))
        if kind == 0:
            raise ValueError("a record has no kind")
        if kind not in (SCHEMA, CHANNEL, MESSAGE, STATISTICS):
            source.position = source.size if kind == FOOTER else source.position + length
            return None

        record = Source(source.take(length))
        if kind == MESSAGE:
            channel, _sequence, recorded, _published = map(record.number, (2, 4, 8, 8))
            return Message(channel, recorded, record.take(record.left))
        if kind == SCHEMA:
            schema = record.number(2)
            self.types[schema] = record.text()
        elif kind == CHANNEL:
            channel, schema = record.number(2), record.number(2)
            name, encoding = record.text(), record.text()
            if channel not in self.channels or not self.channels[channel].type:
                self.channels[channel] = Topic(name, self.types.get(schema, ""), encoding)
        else:
            record.take(TOTALS_BYTES)
            entries = Source(record.sized())
            while entries.left:
                channel = entries.number(2)
                self.counts[channel] = entries.number(8)
        return None

    def _chunk(self, record: Source) -> memoryview:
        _start, _end, size, checksum = map(record.number, (8, 8, 8, 4))
        method = record.text()
        content = decompressed(record.up_to(record.number(8)), method, size)
        if len(content) < size and self.cut_short:
            return content
        if len(content) != size or (checksum and zlib.crc32(content) != checksum):
            raise ValueError("a chunk does not have its size or its checksum")
        return content
