"""The base classes and the byte parser that the three kinds of bag file share.

They are read record by record, and not through their indexes as the usual libraries do. A recorder
that was killed has written no index, and its messages are there all the same.
"""

import bz2
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rangeseg.common.errors import UserError, require
from rangeseg.common.streams import progress

MAX_RECORD_BYTES = 2**30


@dataclass(frozen=True)
class Topic:
    """One topic of a bag."""

    name: str
    type: str  # such as sensor_msgs/PointCloud2
    encoding: str  # of its messages: ros1 or cdr
    count: int = 0


class Message(NamedTuple):
    """One message, still serialised."""

    channel: int  # several channels may have one topic
    recorded: int  # in nanoseconds
    data: memoryview
    place: tuple[int, int] = (0, 0)  # for `Storage.fetch`


class Storage(ABC):
    """One file of a bag. `channels` and `cut_short` are known once `open` has run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.channels: dict[int, Topic] = {}
        self.cut_short = False

    def open(self) -> None:
        counts = self.read_index()
        if counts is None:
            everything = progress(self.messages(), None, f"searching {self.path.name}", "message")
            counts = Counter(message.channel for message in everything)
        self.channels = {i: replace(topic, count=counts[i]) for i, topic in self.channels.items()}

    @abstractmethod
    def read_index(self) -> Counter[int] | None:
        """Fill `channels`, and return each one's number of messages, or None without an index."""

    @abstractmethod
    def messages(self) -> Iterator[Message]:
        """Yield the complete messages in the order of recording, and note each new channel."""

    @abstractmethod
    def fetch(self, place: tuple[int, int]) -> memoryview:
        """Read the data of the message that has this `place`."""


class Source:
    """A cursor over bytes in an open file or in memory. Those in memory are not copied."""

    def __init__(self, content: BinaryIO | bytes | memoryview, position: int = 0) -> None:
        self.content = memoryview(content) if isinstance(content, bytes) else content
        self.position = position
        if isinstance(self.content, memoryview):
            self.size = len(self.content)
        else:
            self.size = os.fstat(self.content.fileno()).st_size

    @property
    def left(self) -> int:
        return self.size - self.position

    def up_to(self, count: int) -> memoryview:
        """Read `count` bytes, or fewer if the source ends first."""
        start, count = self.position, max(0, min(count, self.left))
        if count > MAX_RECORD_BYTES:
            raise ValueError("it has a record of more than 1 GiB")
        self.position += count
        if isinstance(self.content, memoryview):
            return self.content[start : self.position]
        self.content.seek(start)
        return memoryview(self.content.read(count))

    def take(self, count: int) -> memoryview:
        if count > self.left:
            raise EOFError("a record ends early")
        return self.up_to(count)

    def number(self, size: int) -> int:
        """Read an unsigned little-endian integer of `size` bytes."""
        return int.from_bytes(self.take(size), "little")

    def sized(self) -> memoryview:
        """Read a length of four bytes, and then return that many bytes."""
        return self.take(self.number(4))

    def text(self) -> str:
        return str(self.sized(), "utf-8", "replace")


class ChunkedFile(Storage):
    """A file of records, some of which are chunks of further records."""

    first_record: int  # its position

    @abstractmethod
    def read_record(self, source: Source) -> Message | memoryview | None:
        """Read the next record, and return a message itself, a chunk's content, or None."""

    def messages(self) -> Iterator[Message]:
        with self.path.open("rb") as file:
            source = Source(file, self.first_record)
            try:
                while source.left > 0:
                    yield from self._messages_of_record(source)
            except (EOFError, ValueError):
                if not self.cut_short:
                    raise

    def _messages_of_record(self, source: Source) -> Iterator[Message]:
        start = source.position
        record = self.read_record(source)
        if isinstance(record, Message):
            yield record._replace(place=(start, 0))
        elif record is not None:
            chunk = Source(record)
            while chunk.left:
                offset = chunk.position
                if isinstance(inner := self.read_record(chunk), Message):
                    yield inner._replace(place=(start, offset))

    def fetch(self, place: tuple[int, int]) -> memoryview:
        with self.path.open("rb") as file:
            record = self.read_record(Source(file, place[0]))
        if isinstance(record, memoryview):
            record = self.read_record(Source(record, place[1]))
        if not isinstance(record, Message):
            raise UserError(f"{self.path} has changed since it was opened.")
        return record.data


def decompressed(packed: memoryview, method: str, size: int) -> memoryview:
    """Decompress a chunk to at most `size` bytes. A stream that was cut off gives what it has."""
    if method in ("", "none"):
        return packed
    if size > MAX_RECORD_BYTES:
        raise ValueError("it has a chunk of more than 1 GiB")
    if method not in ("bz2", "lz4", "zstd"):
        raise ValueError(f"its compression '{method}' is unknown")
    lz4, zstandard = (require(name, "bags") for name in ("lz4.frame", "zstandard"))
    try:
        if method == "bz2":
            return memoryview(bz2.BZ2Decompressor().decompress(packed, size))
        if method == "lz4":
            return memoryview(lz4.LZ4FrameDecompressor().decompress(packed, size))
        return memoryview(zstandard.ZstdDecompressor().stream_reader(packed).read(size))
    except (OSError, RuntimeError, zstandard.ZstdError) as error:
        raise ValueError(f"a chunk cannot be decompressed: {error}") from error
