"""Importing a user's own file or module as it is now, and listing what came along with it."""

import os
import re
import sys
import sysconfig
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import cache_from_source, find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

# A package in which a file is imported if another module has its name, as with a `torch.py`.
ALIAS = "rangeseg_user"
# The user's modules that were imported here: by name, the file and its content at the time.
_imported: dict[str, tuple[Path, bytes]] = {}
# The files and modules for which they were imported, and the packages that were there before.
_places: set[str] = set()
_of_the_program: set[str] = set()


def import_place(place: str) -> ModuleType:
    """Import `path/file.py` or `package.module`, as if from the working folder."""
    file = Path(place) if place.endswith(".py") else None
    folders = [package_root(file), file.parent, Path.cwd()] if file else [Path.cwd()]
    if any(_is_outdated(name, folders) for name in _imported):
        forget_others(())
    _places.add(place)
    _note_the_program()
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    invalidate_caches()
    try:
        return _import_file(file, folders[0]) if file else import_module(place)
    finally:
        sources_below(folders)


def forget_others(places: Collection[str]) -> None:
    """Unload the user's modules, unless all of them were imported for these `places`."""
    _note_the_program()  # a run that is given functions has no `import_place` to do that
    if _places <= set(places):
        return
    packages = set(map(_top, _imported))
    for name in [name for name in sys.modules if _top(name) in packages]:
        del sys.modules[name]
    for file, _ in _imported.values():
        with suppress(OSError):  # Python's compiled copy would hide an edit within the same second
            os.unlink(cache_from_source(file))
    _imported.clear()
    _places.clear()


def _note_the_program() -> None:
    """Remember the packages that the calling program has loaded itself, which must stay loaded."""
    _of_the_program.clear()
    _of_the_program.update(set(map(_top, sys.modules)) - set(map(_top, _imported)))


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_outdated(name: str, folders: Sequence[Path]) -> bool:
    """Tell whether a module has been edited, or one of `folders` has another of its name."""
    file, source = _imported[name]
    top = _top(name.removeprefix(f"{ALIAS}."))
    namesakes = (folder / entry for folder in folders for entry in (top, f"{top}.py"))
    first = next(filter(Path.exists, namesakes), file)
    return not (file.is_relative_to(first) and file.is_file() and file.read_bytes() == source)


def package_root(file: Path) -> Path:
    """Return the folder above all packages that a file lies in, or that its imports climb to."""
    climbs = re.findall(rb"^\s*from\s+(\.+)", file.read_bytes(), re.M)
    root = file.parents[min(max(map(len, climbs), default=0), len(file.parents) - 1)]
    return next((f for f in (root, *root.parents) if not (f / "__init__.py").is_file()), root)


def _import_file(file: Path, root: Path) -> ModuleType:
    *packages, _ = parts = file.relative_to(root).with_suffix("").parts
    top = root / packages[0] if packages else file
    spec = find_spec(parts[0].replace(".", "_"))
    if spec and str(top) not in (spec.submodule_search_locations or [str(spec.origin)]):
        sys.modules.setdefault(ALIAS, ModuleType(ALIAS)).__path__ = [str(root)]
        packages.insert(0, ALIAS)
    package = import_module(".".join(packages)) if packages else None
    if package and file.name == "__init__.py":
        return package
    name = ".".join([*packages, file.stem.replace(".", "_")])
    if getattr(sys.modules.get(name), "__file__", None) != str(file):
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def sources_below(folders: Sequence[Path]) -> dict[str, tuple[Path, bytes]]:
    """Return the file and the content of each loaded module of `folders`, but of no library."""
    starts = tuple(str(folder / "_")[:-1] for folder in folders)
    standard_library, sources = sysconfig.get_path("stdlib"), {}
    for name, module in list(sys.modules.items()):
        file = str(vars(module).get("__file__") if isinstance(module, ModuleType) else "")
        is_library = "-packages" in file or file.startswith(standard_library)
        if is_library or _top(name) in ("rangeseg", "__main__", "__mp_main__"):
            continue
        if file.startswith(starts) and file.endswith(".py") and Path(file).is_file():
            sources[name] = _imported.get(name) or (Path(file), Path(file).read_bytes())
    _imported.update({name: s for name, s in sources.items() if _top(name) not in _of_the_program})
    return sources
