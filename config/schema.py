"""The value types that both schemas share, and the matching of keys as users spell them."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from rangeseg.common.errors import UserError, did_you_mean

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Chance = Annotated[float, Field(ge=0, le=1)]

# The name of an entry in one of the code's tables, such as a network or a layout.
Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
# The content of a YAML file, or of one of its sections.
Tree = dict[str, Any]

# Other spellings that users give to keys.
SYNONYMS = {"val": "valid", "id": "ids", "colour": "color", "ignored": "ignore"}


class Affects(IntEnum):
    """How far a key's effect reaches. A field says it in its annotation, or takes its section's.

    Resuming, `compare`, a prediction folder and an exported file all go by this.
    """

    NOTHING = 0  # only names, paths, logging or speed
    COURSE = 1  # what a run learns or scores, and yet it may change when the run resumes
    TRAINING = 2  # what a run learns or scores, from its start on
    READING = 3  # a model's labels, through the way in which a file is read
    LABELS = 4  # a model's labels; this is the default


class Section(BaseModel):
    """A heading of a config file. The text below each key becomes its line in docs/keys.md."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def match(word: object, known: Any) -> str | None:
    """Return the entry of `known` that `word` means, whatever its letter case, or None."""
    plain = str(word).strip().lower().replace("-", "_")
    names = {str(name).lower().replace("-", "_"): name for name in known}
    return names.get(plain) or names.get(SYNONYMS.get(plain, ""))


def choose(word: str, known: Collection[str], key: str) -> str:
    """Return the entry of `known` that `word` means, or refuse the word as a value of `key`."""
    if found := match(word, known):
        return found
    raise UserError(f"{key}: there is no '{word}'. {did_you_mean(word, known)}")


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def type_at(kind: Any, path: Sequence[str]) -> Any:
    """Return the type of the key at `path` below the section `kind`, or None if there is none."""
    for part in path:
        if is_section(kind) and (name := match(part, kind.model_fields)):
            kind = kind.model_fields[name].annotation
        elif get_origin(kind) is dict:
            kind = get_args(kind)[1]
        else:
            return None
    return kind


def normalise(raw: Any, kind: Any, where: str, problems: list[str], blank_clears: bool) -> Any:
    """Return `raw` in the spelling of the type `kind`. Unknown keys go to `problems` instead.

    In a file, a heading with nothing below it counts as absent, since its lines are usually just
    commented out. With `blank_clears`, as in `--set split.test=`, it empties a list or a table.
    """
    if get_origin(kind) is Literal:
        return match(raw, get_args(kind)) or raw
    if get_origin(kind) is list and is_section(inner := get_args(kind)[0]):
        return [
            normalise(entry, inner, f"{where.rstrip('.')}, entry {number}: ", problems, False)
            for number, entry in enumerate(_as_entries(raw), 1)
        ]
    if get_origin(kind) in (list, tuple) and isinstance(raw, str | int | float):
        # `valid: 8`, and `train: 0, 1` without its brackets
        return [part.strip() for part in str(raw).split(",")]
    if get_origin(kind) is dict and get_args(kind)[0] is not str and isinstance(raw, dict):
        numbered = {_number(key): value for key, value in raw.items()}
        if len(numbered) < len(raw):
            problems.append(f"{where.rstrip('.')}: a number is there twice, as 1 and 01 would be.")
        return numbered
    if not (isinstance(raw, dict) and is_section(kind)):
        return raw
    result: dict[str, Any] = {}
    for key, value in raw.items():
        name = match(key, kind.model_fields)
        if name is None:
            advice = did_you_mean(str(key), kind.model_fields)
            if "class" in str(key).lower() and "weight" in str(key).lower():
                advice = "Give the class a `weight` in `classes`, or --set classes.NAME.weight=5."
            problems.append(f"{where}{key}: unknown key. {advice}")
        elif name in result:
            problems.append(f"{where}{key}: the same key as '{name}'. Keep one of them.")
        else:
            inner = kind.model_fields[name].annotation
            container = get_origin(inner) in (list, dict)
            if value is None and container and blank_clears:
                value = get_origin(inner)()
            if value is None and (container or is_section(inner)):
                continue
            result[name] = normalise(value, inner, f"{where}{name}.", problems, blank_clears)
    return result


def _as_entries(raw: Any) -> list[Any]:
    """Return the entries of `classes`, which users may also give by name: `{car: [10, 252]}`."""
    if not isinstance(raw, dict):
        return raw if isinstance(raw, list) else [raw]
    return [
        {"name": name, **(value if isinstance(value, dict) else {"ids": value})}
        for name, value in raw.items()
    ]


def _number(key: object) -> object:
    text = str(key).strip()
    return int(text) if text.isdecimal() and len(text) < 20 else key


def problems_in(error: ValidationError) -> list[tuple[str, str]]:
    """Return the dotted key and a sentence for each problem that pydantic has found."""
    found = []
    for item in error.errors():
        key = ".".join(str(part) for part in item["loc"])
        if item["type"] == "missing":
            problem = "missing. Add it."
        elif item["type"] == "value_error":
            problem = str(item["ctx"]["error"])
        elif item["type"] == "model_type":
            problem = "should hold 'key: value' lines, indented below it."
        elif item["type"] == "string_type" and item["input"] is None:
            problem = "should be a name; got nothing. Names such as null and ~ need quotes."
        elif item["type"] == "string_unicode":
            problem = f"{item['input']!r} is not valid UTF-8. Rename that file or folder."
        else:
            given = "nothing" if item["input"] is None else repr(item["input"])[:60]
            problem = f"{item['msg'].removeprefix('Input ')}; got {given}."
        found.append((key, problem))
    return found
