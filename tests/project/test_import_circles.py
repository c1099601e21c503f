"""No module imports itself by way of others, even inside a function or for type checking."""

import grimp

from tests.conftest import ROOT
from tests.project.test_docstrings import PACKAGES


def circles(graph):
    """List the shortest circle through each import that is part of one, once per set of modules."""
    found = {}
    for module in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(module) - {module}):
            if way_back := graph.find_shortest_chain(imported, module):
                found.setdefault(frozenset(way_back), " -> ".join([module, *way_back]))
    return list(found.values())


def test_no_module_is_in_an_import_circle(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    names = [path.parent.name for one in PACKAGES for path in ROOT.glob(f"{one}/__init__.py")]
    graph = grimp.build_graph(*names, exclude_type_checking_imports=False, cache_dir=None)
    assert circles(graph) == []


def test_a_circle_is_named_once_with_all_its_modules():
    graph = grimp.ImportGraph()
    for importer, imported in ("ab", "bc", "ca", "cd"):
        graph.add_import(importer=importer, imported=imported)
    assert circles(graph) == ["a -> b -> c -> a"]
