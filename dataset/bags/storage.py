"""One file of a bag, as rosbags, mcap or SQLite parses it.

The libraries' readers of whole bags need the index, which a killed recorder has not written, and
they load all of it to fetch one message. So the messages are taken here record by record.
"""

import bz2
import io
import sqlite3
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rangeseg.common.errors import UserError, reading, require
from rangeseg.common.outputs import PREDICTED
from rangeseg.common.streams import progress

MAX_RECORD_BYTES = 2**30


class Topic(NamedTuple):
    """One topic of a bag."""

    name: str
    type: str  # such as sensor_msgs/PointCloud2
    encoding: str  # of its messages: ros1 or cdr


class Message(NamedTuple):
    """One message, still serialised."""

    channel: int  # several channels may have one topic
    recorded: int  # in nanoseconds
    data: bytes
    place: tuple[int, int] = (0, 0)  # where its record starts, and its number in that record


class Storage(ABC):
    """A bag file with its topics. It keeps nothing open, so threads and workers can share it."""

    magic: bytes  # the first bytes of such a file
    kind: str  # its name in messages
    is_predicted = False  # its metadata says that the clouds' labels are model-made

    def __init__(self, path: Path) -> None:
        self.path, self.cut_short = path, False
        self.topics: dict[int, Topic] = {}  # by channel
        self.about: dict[str, str] = {}  # the metadata of a bag that rangeseg has labelled
        with reading(path), path.open("rb") as file:
            if file.read(len(self.magic)) != self.magic:
                raise UserError(f"{path} is no {self.kind}.")
            self.counts = self.read_index(file)
        if not self.counts:
            messages = progress(self.messages(), None, f"searching {path.name}", "message")
            self.counts = Counter(message.channel for message in messages)

    @abstractmethod
    def read_index(self, file: BinaryIO) -> dict[int, int]:
        """Set `topics` and `cut_short`. Return each channel's number of messages, if known."""

    @abstractmethod
    def read_from(self, start: int) -> Iterator[Message]:
        """Yield the messages from the record at `start` on, or from the first one for 0."""

    def messages(self) -> Iterator[Message]:
        """Yield all messages in the order of recording. A file that was cut short ends early."""
        try:
            with reading(self.path):
                yield from self.read_from(0)
        except UserError:
            if not self.cut_short:
                raise

    def fetch(self, place: tuple[int, int]) -> bytes:
        """Read the data of the message that has this `place`."""
        return next(islice(self.read_from(place[0]), place[1], None)).data


class ChunkedFile(Storage):
    """A file of records, some of which are chunks of further records."""

    @abstractmethod
    def read_record(self, file: BinaryIO) -> Iterator[Message]:
        """Yield the messages in the file's next record, and add new channels to `topics`."""

    def read_from(self, start: int) -> Iterator[Message]:
        with self.path.open("rb") as file:
            file.seek(start or len(self.magic))
            while file.peek(1):
                position = file.tell()
                for number, message in enumerate(self.read_record(file)):
                    yield message._replace(place=(position, number))


class Ros1File(ChunkedFile):
    """A ROS 1 bag."""

    magic, kind = b"#ROSBAG V2.0\n", "ROS 1 bag of format 2.0"

    def read_index(self, file: BinaryIO) -> dict[int, int]:
        ros1 = require("rosbags.rosbag1.reader", "bags")
        if ros1.Header.read(file).get("encryptor"):
            raise UserError(f"{self.path} is encrypted. Run `rosbag decrypt` on it.")
        try:
            with ros1.Reader(self.path) as reader:
                self.topics = {c.id: Topic(c.topic, c.msgtype, "ros1") for c in reader.connections}
                return {connection.id: connection.msgcount for connection in reader.connections}
        except ros1.ReaderError:
            self.cut_short = True
            return {}

    def read_record(self, file: BinaryIO) -> Iterator[Message]:
        ros1 = require("rosbags.rosbag1.reader", "bags")
        header = ros1.Header.read(file)
        kind = header.get_uint8("op")
        if kind == ros1.RecordType.CONNECTION:
            message_type = ros1.Header.read(file).get_string("type")
            topic = Topic(header.get_string("topic"), message_type, "ros1")
            self.topics.setdefault(header.get_uint32("conn"), topic)
        elif (length := ros1.read_uint32(file)) > MAX_RECORD_BYTES:
            raise ValueError("it has a record of more than 1 GiB")
        elif kind == ros1.RecordType.MSGDATA:
            data = ros1.read_bytes(file, length)
            yield Message(header.get_uint32("conn"), header.get_time("time"), data)
        elif kind != ros1.RecordType.CHUNK:
            file.seek(length, io.SEEK_CUR)
        # The records in a chunk without compression simply follow, like any others.
        elif (method := header.get_string("compression")) != "none":
            lz4 = require("lz4.frame", "bags")
            stream = {"bz2": bz2.BZ2Decompressor, "lz4": lz4.LZ4FrameDecompressor}[method]()
            # Both sizes are 0 until the recorder closes the chunk.
            size = min(header.get_uint32("size") or MAX_RECORD_BYTES, MAX_RECORD_BYTES)
            content = stream.decompress(file.read(length or MAX_RECORD_BYTES), size)
            chunk = io.BytesIO(content)
            while chunk.tell() < len(content):
                yield from self.read_record(chunk)


class McapFile(ChunkedFile):
    """An MCAP file, with the messages of ROS 1 or of ROS 2."""

    magic, kind = b"\x89MCAP0\r\n", "MCAP file"

    def read_index(self, file: BinaryIO) -> dict[int, int]:
        self._types: dict[int, str] = {}  # by the id of the schema
        self.is_predicted = PREDICTED.encode() in file.read(256)
        file.seek(-len(self.magic), io.SEEK_END)
        self.cut_short = file.read() != self.magic
        file.seek(0)
        reader = require("mcap.reader", "bags").SeekingReader(file)
        if self.is_predicted and not self.cut_short:
            self.about = next(reader.iter_metadata()).metadata
        # A summary is optional, and so is each of its parts.
        if self.cut_short or not (summary := reader.get_summary()) or not summary.statistics:
            return {}
        self._note([*summary.schemas.values(), *summary.channels.values()])
        counts = summary.statistics.channel_message_counts
        return counts if counts.keys() <= self.topics.keys() else {}

    def _note(self, records: list[Any]) -> None:
        """Add the schemas and channels among `records` to those that are known."""
        mcap = require("mcap.records", "bags")
        for record in records:
            if isinstance(record, mcap.Schema):
                self._types[record.id] = record.name
            elif isinstance(record, mcap.Channel) and record.schema_id in self._types:
                topic = Topic(record.topic, self._types[record.schema_id], record.message_encoding)
                self.topics[record.id] = topic

    def read_record(self, file: BinaryIO) -> Iterator[Message]:
        mcap, streams = (require(f"mcap.{name}", "bags") for name in ("records", "stream_reader"))
        reader = streams.StreamReader(
            file, skip_magic=True, emit_chunks=True, record_size_limit=MAX_RECORD_BYTES
        )
        records = [next(reader.records)]
        if isinstance(records[0], mcap.Footer):
            file.seek(0, io.SEEK_END)
        elif isinstance(records[0], mcap.Chunk):
            if records[0].uncompressed_size > MAX_RECORD_BYTES:
                raise ValueError("it has a chunk of more than 1 GiB")
            records = streams.breakup_chunk(records[0], validate_crc=True)
        self._note(records)
        for record in records:
            if isinstance(record, mcap.Message):
                yield Message(record.channel_id, record.log_time, record.data)


class SqliteFile(Storage):
    """A ROS 2 SQLite file, in which each row of the table of messages is a record."""

    magic, kind = b"SQLite format 3\0", "SQLite file"

    def _connect(self) -> closing[sqlite3.Connection]:
        mode = "mode=ro" if self._has_log else "immutable=1"
        database = sqlite3.connect(f"{self.path.resolve().as_uri()}?{mode}", uri=True)
        # This lets SQLite open a file that has fewer pages than its header says.
        database.execute("PRAGMA writable_schema = ON")
        return closing(database)

    def read_index(self, file: BinaryIO) -> dict[int, int]:
        # A recorder that was killed leaves its last messages in a log beside the file.
        log = self.path.with_name(f"{self.path.name}-wal")
        self._has_log = log.exists() and log.stat().st_size > 0
        page, pages = struct.unpack(">H10xI", file.read(16))
        self._lacks_pages = self.path.stat().st_size < (65536 if page == 1 else page) * pages
        self.cut_short = self._has_log or self._lacks_pages
        with self._connect() as database:
            topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self.topics = {channel: Topic(*rest) for channel, *rest in topics}
            query = "SELECT topic_id, count(*) FROM messages GROUP BY topic_id"
            return {} if self.cut_short else dict(database.execute(query))

    def read_from(self, start: int) -> Iterator[Message]:
        # One query for each row, since a cursor reads ahead and would lose a cut file's last one.
        query = "SELECT id, topic_id, timestamp, data FROM messages WHERE id >= ? ORDER BY id"
        with self._connect() as database:
            while row := database.execute(f"{query} LIMIT 1", (start,)).fetchone():
                row_id, channel, recorded, data = row
                yield Message(channel, recorded, data or b"", (row_id, 0))
                start = row_id + 1

    def messages(self) -> Iterator[Message]:
        """Yield all messages but the last of a cut file, which SQLite may fill up with zeros."""
        if not self._lacks_pages:
            return super().messages()
        return (message for message, _ in pairwise(super().messages()))
