"""ROS 1's .bag files, of format 2.0."""

from collections import Counter

from rangeseg.common.errors import UserError
from rangeseg.dataset.bags.storage import (
    MAX_RECORD_BYTES,
    ChunkedFile,
    Message,
    Source,
    Topic,
    decompressed,
)

MAGIC = b"#ROSBAG V2.0\n"
MESSAGE, CHUNK, CHUNK_INFO, CONNECTION = 2, 5, 6, 7


class Header:
    """A record's fields, each stored as name=value."""

    def __init__(self, content: memoryview) -> None:
        source = Source(content)
        self.fields: dict[bytes, bytes] = {}
        while source.left:
            name, _, value = bytes(source.sized()).partition(b"=")
            self.fields[name] = value

    def _value(self, name: str) -> bytes:
        if name.encode() not in self.fields:
            raise ValueError(f"a record has no field '{name}'")
        return self.fields[name.encode()]

    def number(self, name: str) -> int:
        return int.from_bytes(self._value(name), "little")

    def text(self, name: str) -> str:
        return self._value(name).decode("utf-8", "replace")


class Ros1File(ChunkedFile):
    """A ROS 1 bag. Its first record says where the index is, once the recording has ended."""

    first_record = len(MAGIC)

    def read_index(self) -> Counter[int] | None:
        with self.path.open("rb") as file:
            source = Source(file)
            if source.up_to(len(MAGIC)) != MAGIC:
                raise UserError(f"{self.path} is no ROS 1 bag of format 2.0.")
            header = Header(source.sized())
            if header.fields.get(b"encryptor"):
                raise UserError(f"{self.path} is encrypted. Run `rosbag decrypt` on it.")
            source.position = header.number("index_pos")
            try:
                if source.position:
                    return self._counts(source, header)
            except (EOFError, ValueError):
                pass
        self.cut_short = True
        return None

    def _counts(self, index: Source, bag: Header) -> Counter[int]:
        for _ in range(bag.number("conn_count")):
            self.read_record(index)
        counts: Counter[int] = Counter()
        for _ in range(bag.number("chunk_count")):
            header, entries = Header(index.sized()), Source(index.sized())
            if header.number("op") != CHUNK_INFO:
                raise ValueError("its index is damaged")
            while entries.left:
                channel = entries.number(4)
                counts[channel] += entries.number(4)
        return counts

    def read_record(self, source: Source) -> Message | memoryview | None:
        header = Header(source.sized())
        kind = header.number("op")
        if kind == CHUNK:
            return self._chunk(header, source)
        data = source.sized()
        if kind == MESSAGE:
            nanoseconds, seconds = divmod(header.number("time"), 2**32)
            return Message(header.number("conn"), seconds * 10**9 + nanoseconds, data)
        if kind == CONNECTION:
            topic = Topic(header.text("topic"), Header(data).text("type"), "ros1")
            self.channels.setdefault(header.number("conn"), topic)
        return None

    def _chunk(self, header: Header, source: Source) -> memoryview:
        length, size = source.number(4), header.number("size")
        if self.cut_short and not length:  # the recorder writes both when it closes the chunk
            length, size = source.left, MAX_RECORD_BYTES
        return decompressed(source.up_to(length), header.text("compression"), size)
