"""A user's data file, which can be added to while its comments and its layout stay."""

import io
import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from rangeseg.common import files
from rangeseg.common.errors import reading
from rangeseg.config import cenet
from rangeseg.config.data import ClassEntry
from rangeseg.config.load import load_config
from rangeseg.config.schema import match


def _styled(value: Any, one_line: bool = False) -> Any:
    """Wrap a value for ruamel.yaml so that its plain lists, and each class, take one line."""
    if isinstance(value, dict):
        styled: Any = CommentedMap({key: _styled(child) for key, child in value.items()})
    elif isinstance(value, list | tuple):
        styled = CommentedSeq(_styled(child, one_line=True) for child in value)
        one_line = not any(isinstance(child, dict) for child in value)
    else:
        return value
    if one_line:
        styled.fa.set_flow_style()
    return styled


def _spelling(mapping: Any, name: str) -> Any:
    """Return the key `name` as the file spells it."""
    return next((key for key in mapping if match(key, [name])), name)


class DataFile:
    """A data file that is being edited. Its keys are found in any spelling that loading accepts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.yaml = YAML()  # which makes no objects out of tags, and runs no code
        self.yaml.preserve_quotes, self.yaml.width = True, 4096
        content = path.read_bytes()
        self.line_end = "\r\n" if b"\r" in content else "\n"
        with reading(path):
            self.tree = self.yaml.load(content)

    def has(self, key: str) -> bool:
        return self.tree.get(_spelling(self.tree, key)) is not None

    def set(self, key: str, value: Any) -> None:
        self.tree[_spelling(self.tree, key)] = _styled(value)

    def remove(self, key: str) -> None:
        self.tree.pop(_spelling(self.tree, key), None)

    def add_to_table(self, key: str, entries: dict[int, Any]) -> None:
        if not self.has(key):
            self.set(key, {})
        table = self.tree[_spelling(self.tree, key)]
        present = {int(str(number)) for number in table}
        table.update({n: _styled(value) for n, value in entries.items() if n not in present})

    def add_class(self, entry: ClassEntry, index: int) -> None:
        """Append a class, in the form in which the file has its others."""
        classes, keys = self.tree.get(_spelling(self.tree, "classes")), entry.plain()
        if isinstance(classes, list):
            classes.append(_styled(keys, one_line=True))
        elif classes:
            classes[entry.name] = _styled({k: v for k, v in keys.items() if k != "name"}, True)
        else:
            for key, entries in cenet.tables_of([entry], index).items():
                self.add_to_table(key, entries)

    def set_split(self, split: str, before: list[str], entries: list[str]) -> None:
        """Give a split new `entries`. If those only extend its list, that keeps its comments."""
        if not self.has("split"):  # a preset may hold them
            self.set("split", {})
        splits = self.tree[_spelling(self.tree, "split")]
        key = _spelling(splits, split)
        if isinstance(splits.get(key), list) and entries[: len(before)] == before:
            splits[key].extend(entries[len(before) :])
        else:
            splits[key] = _styled(entries)

    def save(self) -> None:
        """Write the edited file in the place of the old one, but only if it still loads."""
        text = io.StringIO()
        self.yaml.dump(self.tree, text)
        content = text.getvalue().replace("\r", "").replace("\n", self.line_end)
        with files.atomic(self.path.resolve()) as temporary:
            temporary.write_bytes(content.encode())
            load_config(None, temporary)
            shutil.copymode(self.path, temporary)
