"""Writes keys.md from the schemas' own descriptions: `python -m docs.make_keys`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo

from rangeseg.config import cenet
from rangeseg.config.arch import Arch
from rangeseg.config.data import ClassEntry, Data
from rangeseg.config.load import all_keys, effect_of
from rangeseg.config.schema import Affects, Section, is_section

PAGE = Path(__file__).with_name("keys.md")
HEAD = """# All keys

[Configuration](configuration.md) explains how the two files work. This page is written by
`python -m docs.make_keys` from the descriptions in `config/`, so edit those and not this page.
Each key is named as `--set` takes it."""


def page() -> str:
    parts = [HEAD, "## The architecture file", *_tables(Arch, "")]
    parts += ["## The data file", *_tables(Data, "")]
    parts += ["### An entry of classes", _table(ClassEntry.model_fields, "")]
    return "\n\n".join([*parts, *_cenets_spelling()]) + "\n"


def _cenets_spelling() -> Iterator[str]:
    yield "## CENet's spelling"
    yield "Each key on the left is read as that on the right, also where it is a section."
    rows = [f"| `{theirs}` | `{ours}` |" for theirs, ours in cenet.KEYS.items()]
    yield "\n".join(["| in CENet's files | here |", "|---|---|", *rows])
    values = [f"`{key}: {theirs}` means `{ours}`" for key, (theirs, ours) in cenet.VALUES.items()]
    yield (
        f"{', and '.join(values)}. `post.KNN.use` chooses between `knn` and `none`, and "
        "`post.method: auto` follows it. These keys are accepted, and have no effect: "
        f"{', '.join(f'`{key}`' for key in cenet.WITHOUT_EFFECT)}."
    )
    yield _one_line(inspect.getdoc(cenet.ClassTables))
    yield _table(cenet.ClassTables.model_fields, "")


def _table(fields: dict[str, FieldInfo], prefix: str) -> str:
    rows = [_row(prefix + key, field) for key, field in fields.items()]
    return "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])


def _tables(section: type[Section], prefix: str) -> Iterator[str]:
    """Yield a section's description and its own keys, and then the sections inside it."""
    if prefix:
        yield f"### {prefix.rstrip('.')}"
    yield _one_line(inspect.getdoc(section))
    fields: dict[str, Any] = section.model_fields
    inner = {key: f.annotation for key, f in fields.items() if is_section(f.annotation)}
    if own := {key: field for key, field in fields.items() if key not in inner}:
        yield _table(own, prefix)
    for key, kind in inner.items():
        yield from _tables(kind, f"{prefix}{key}.")


def _row(key: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"{key} has no description. Write one below it in its schema.")
    meaning = _one_line(field.description)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1:
        meaning += f" It is one of {', '.join(f'`{choice}`' for choice in choices)}."
    for rule in field.metadata:
        if (most := getattr(rule, "le", 0)) > 1:
            meaning += f" It is at most {most:,}."
        if most := getattr(rule, "max_length", 0):
            meaning += f" It has at most {most} entries."
    if key in (*all_keys(Arch), *all_keys(Data)) and effect_of(key) < Affects.TRAINING:
        meaning += " It may change on resume."
    return f"| `{key}` | {_default(field)} | {meaning} |"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    # Inside a list, since YAML ends a lone value with a marker.
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1000)
    return f"`{text.strip()[1:-1]}`"


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
