"""Every class and public function in the source packages has a docstring.

The files are parsed, not imported, so the test needs no framework or device.
"""

import ast
from collections import defaultdict

from tests.conftest import ROOT

PACKAGES = ("fd_backends*", "conformance_tests", "benchmarks", "tools")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def source_modules():
    """Parse each source file. The conformance suite's tests are explained by their names."""
    return {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
        for package in PACKAGES
        for path in sorted(ROOT.glob(f"{package}/**/*.py"))
        if not (package == "conformance_tests" and path.name.startswith("test_"))
    }


def definitions(scope, owner=None):
    """Yield each class and function outside any function, with the class that holds it."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            yield node, owner
        if not isinstance(node, FUNCTIONS):
            yield from definitions(node, node if isinstance(node, ast.ClassDef) else owner)


def last_name(expression):
    """Return `Ops` for any of `Ops`, `contract.Ops` and `Ops[Array]`."""
    return ast.unparse(expression).partition("[")[0].rpartition(".")[2]


def is_documented(method, owner, classes):
    """Whether the class or a base documents a method of this name. Bases are found by name."""
    pending, seen = [owner], set()
    while pending:
        cls = pending.pop()
        seen.add(cls)
        for node in cls.body:
            if isinstance(node, FUNCTIONS) and node.name == method and ast.get_docstring(node):
                return True
        pending += [c for base in cls.bases for c in classes[last_name(base)] if c not in seen]
    return False


def undocumented(modules):
    """List the definitions that need a docstring and have none, as `path:line name`."""
    classes = defaultdict(list)
    for tree in modules.values():
        for node, _ in definitions(tree):
            if isinstance(node, ast.ClassDef):
                classes[node.name].append(node)
    missing = []
    for path, tree in modules.items():
        for node, owner in definitions(tree):
            if ast.get_docstring(node):
                continue
            if isinstance(node, FUNCTIONS) and (
                node.name.startswith("_")
                or {"overload", "override"} & {*map(last_name, node.decorator_list)}
                or (owner and is_documented(node.name, owner, classes))
            ):
                continue
            missing.append(f"{path}:{node.lineno} {node.name}")
    return missing


def test_every_class_and_public_function_has_a_docstring():
    missing = undocumented(source_modules())
    assert not missing, "Say what each of these is for:\n" + "\n".join(missing)


def test_only_private_nested_and_overriding_functions_are_excused():
    source = '''
class Base:
    """A base."""
    def told(self):
        """Documented here."""
        def nested(): ...
    def untold(self): ...
class _Child(Base[int]):
    def told(self): ...
    def untold(self): ...
    def _private(self): ...
if True:
    async def conditional(): ...
'''
    assert undocumented({"a.py": ast.parse(source)}) == [
        "a.py:7 untold",
        "a.py:8 _Child",
        "a.py:10 untold",
        "a.py:13 conditional",
    ]
