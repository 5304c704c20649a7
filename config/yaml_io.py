"""Reading YAML as its author meant it.

YAML 1.1 reads `1e-4` as text, `010` as 8 and `no` as false. Here every scalar but null stays
text, and the schema, which knows what each key holds, converts it. No object is constructed.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from rangeseg.common.errors import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 20
_TAG = "tag:yaml.org,2002:"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Unquoted(str):
    """A scalar that had no quotes, and so may mean a number or a switch."""


def typed(value: Any) -> Any:
    """Return `value` with its numbers and switches converted, for keys that no schema describes."""
    if isinstance(value, dict):
        return {key: typed(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [typed(child) for child in value]
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", value, re.I):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return _SWITCHES.get(value.lower(), str(value))


class _Reader:
    """Turns a composed YAML document into plain values, within the limits above."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.values = 0

    def fail(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.source}, line {node.start_mark.line + 1}: {problem}")

    def read(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise self.fail(node, "too many values, or an alias that contains itself.")
        if not node.tag.startswith(_TAG) or "python" in node.tag:
            raise self.fail(node, f"the tag {node.tag} is not allowed. Write a plain value.")
        if isinstance(node, yaml.ScalarNode):
            text = node.value if node.style else Unquoted(node.value)
            return None if node.tag == _TAG + "null" else text
        if isinstance(node, yaml.SequenceNode):
            return [self.read(child, depth + 1) for child in node.value]
        return self.mapping(node, depth)

    def mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, child in node.value:
            value = self.read(child, depth + 1)
            if key.tag == _TAG + "merge":
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise self.fail(key, "only mappings can be merged with <<.")
                    merged = part | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise self.fail(key, "a key must be a plain word or number.")
            elif key.value in entries:
                first = lines[key.value]
                raise self.fail(key, f"'{key.value}' is on line {first} too. Keep one of them.")
            else:
                entries[key.value], lines[key.value] = value, key.start_mark.line + 1
        return merged | entries


def parse(text: bytes | str, source: str) -> Any:
    """Return the one YAML document in `text`, with its scalars as text. Messages name `source`."""
    try:
        # The event stream is flat; composing recurses, so the depth is checked before.
        depth = 0
        for event in yaml.parse(text, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{source} is nested more than {MAX_DEPTH} deep.")
        documents = [_Reader(source).read(node) for node in yaml.compose_all(text, _LOADER)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Check brackets and quotes, and look for tabs or non-breaking spaces."
        if re.search("escape|hex", error.problem or ""):
            advice = "A backslash has a meaning inside double quotes. Use single quotes, or /."
        raise UserError(f"{source}{line}: not valid YAML ({error.problem}). {advice}") from error
    except yaml.reader.ReaderError as error:
        content = text if isinstance(text, bytes) else text.encode()
        number = content[: error.position].count(b"\n") + 1
        raise UserError(
            f"{source}, line {number}: {error.reason}. Save the file as UTF-8."
        ) from error
    except UnicodeError as error:
        raise UserError(f"{source}: the value is not valid UTF-8.") from error
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise UserError(
            f"{source} holds {len(documents)} documents. Remove the '---' between them."
        )
    return documents[0] if documents else None


def read_mapping(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, so it is no configuration file.")
    content = parse(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no 'key: value' lines. See docs/configuration.md.")
    return content


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line, and no aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence(_TAG + "seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def dump(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def in_one_line(content: Any) -> str:
    """Return `content` as YAML in a single line."""
    text = yaml.dump(
        [content], Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES
    )
    return text.strip()[1:-1]  # as the one entry of a list, which is always on one line
