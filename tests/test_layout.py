"""The shape of the source. `lint-imports` holds its layers."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp

from tests.helpers import CHECKOUT


def test_no_folder_of_the_source_has_more_than_fifteen_files():
    tops = (
        "common",
        "config",
        "dataset",
        "modules",
    )  # rangeseg/commands has a file for each command
    sizes = Counter(file.parent for top in tops for file in (CHECKOUT / top).rglob("*.py"))
    assert len(sizes) > len(tops) and max(sizes.values()) <= 15, sizes.most_common(1)


def test_no_import_leads_back_to_its_own_file():
    """Imports inside functions count too, and so does a package's own __init__.py."""
    graph = grimp.build_graph("rangeseg", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "rangeseg.modules.setup.check" in imports["rangeseg.commands.check"]
    TopologicalSorter(imports).prepare()  # raises an error that names a cycle
