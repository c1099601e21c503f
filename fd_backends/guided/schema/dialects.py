"""Rewriting a schema of any draft into one plain form, which both engines and the validator read.

It is draft 2020-12 with no annotations and no ids. Each `$ref` is `#` or `#/$defs/nN`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import jsonschema
import jsonschema_specifications
import referencing.exceptions
from referencing import jsonschema as drafts

from fd_backends.guided.grammar import GrammarError
from fd_backends.guided.schema.keywords import ignored_in

MAX_SUBSCHEMAS: Final = 30_000
UNRESOLVED: Final = "x-unresolved"
"""Marks, with its address, where a `$ref` led to another document. No value is allowed there."""

Node = dict[str, Any]

_REFS: Final = ("$ref", "$dynamicRef", "$recursiveRef")
NAMED_SUBSCHEMA_KEYWORDS: Final = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
}
"""The keywords whose value maps names to subschemas."""
SUBSCHEMA_KEYWORDS: Final = {
    "items", "prefixItems", "unevaluatedItems", "contains", "additionalProperties",
    "unevaluatedProperties", "propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then",
    "else",
}  # fmt: skip
"""The keywords whose value is a subschema, or a list of them."""
ASSERTIONS: Final = {
    *jsonschema.Draft202012Validator.VALIDATORS,
    *SUBSCHEMA_KEYWORDS,
    *NAMED_SUBSCHEMA_KEYWORDS,
    "minContains",
    "maxContains",
} - {*_REFS}
_OLD_DRAFTS: Final = {
    "draft-03": drafts.DRAFT3,
    "draft-04": drafts.DRAFT4,
    "draft-06": drafts.DRAFT6,
    "draft-07": drafts.DRAFT7,
}


def map_children(node: Node, change: Callable[[Node], Any]) -> Node:
    """Return a copy of a schema node in which `change` has replaced each direct subschema."""

    def one(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    def field(key: str, value: Any) -> Any:
        if key in NAMED_SUBSCHEMA_KEYWORDS and isinstance(value, dict):
            return {name: one(child) for name, child in value.items()}
        if key in SUBSCHEMA_KEYWORDS:
            return [one(child) for child in value] if isinstance(value, list) else one(value)
        return value

    return {key: field(key, value) for key, value in node.items()}


def map_subschemas(node: Node, change: Callable[[Node], Node]) -> Node:
    """Return a copy of a plain schema in which `change` has replaced each node, children first."""
    copy = map_children(node, lambda child: map_subschemas(child, change))
    if "$defs" in node:
        copy["$defs"] = {name: map_subschemas(one, change) for name, one in node["$defs"].items()}
    return change(copy)


class Plain(NamedTuple):
    """A schema in the plain form, and what that leaves out."""

    root: Node
    unresolved: list[str]
    """The `$ref`s that lead to other documents."""
    ignored: list[tuple[str, str]]
    """The unknown keywords and formats, each as its kind and its name."""


def to_plain(root: Node) -> Plain:
    """Rewrite a schema into the plain form.

    Drafts differ in how ids move a `$ref`. The named one is tried first, then each that might fit.
    """
    named = [draft for name, draft in _OLD_DRAFTS.items() if name in str(root.get("$schema"))]
    results, errors = [], []
    for draft in dict.fromkeys([*named, drafts.DRAFT202012, drafts.DRAFT7, drafts.DRAFT4]):
        try:
            results.append(_Rewriter(draft, is_old=bool(named)).rewrite(root))
        except GrammarError as error:
            errors.append(error)
        except (AttributeError, TypeError, ValueError) as error:
            errors.append(GrammarError(f"an $id, $ref or subschema is malformed: {error}"))
        if results and not results[-1].unresolved:
            break
    if not results:
        raise errors[0]
    return min(results, key=lambda result: len(result.unresolved))


class _Rewriter:
    """Copies a schema into the plain form, resolving its references by one draft's rules."""

    def __init__(self, draft: Any, *, is_old: bool) -> None:
        self._draft, self._is_old = draft, is_old
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []
        self._unresolved: list[str] = []
        self._ignored: list[tuple[str, str]] = []
        self._count = self._documents = 0
        self._dynamic = False

    def rewrite(self, root: Node) -> Plain:
        """Do the work of `to_plain` for this draft."""
        self._names[id(root)] = "#"
        plain = self._copy(
            root,
            jsonschema_specifications.REGISTRY.resolver_with_root(
                self._draft.create_resource(root)
            ),
        )
        definitions = {}
        for number, target in enumerate(self._targets):  # The list grows meanwhile.
            definitions[f"n{number}"] = self._copy(target.contents, target.resolver)
        if self._dynamic and self._documents:
            raise GrammarError(
                "$dynamicRef and $recursiveRef are not supported beside a nested $id"
            )
        plain |= {"$defs": definitions} if definitions else {}
        return Plain(plain, self._unresolved, self._ignored)

    def _copy(self, node: Node | bool, resolver: Any) -> Node:
        if isinstance(node, bool):
            return {} if node else {"enum": []}
        self._count += 1
        self._documents += "$id" in node and self._count > 1
        if self._count > MAX_SUBSCHEMAS:
            raise GrammarError(f"it has more than the limit of {MAX_SUBSCHEMAS:,} subschemas")
        self._ignored += ignored_in(node, ASSERTIONS)
        ignores_siblings = self._is_old and "$ref" in node
        plain = map_children(
            {} if ignores_siblings else _modern(node, is_old=self._is_old),
            lambda child: self._copy(
                child, resolver.in_subresource(self._draft.create_resource(child))
            ),
        )
        self._dynamic |= any(key in node for key in _REFS[1:])
        first, *others = [self._link(node[key], resolver) for key in _REFS if key in node] or [{}]
        if others:
            plain["allOf"] = [*plain.get("allOf", ()), *others]
        plain = first if UNRESOLVED in first else first | plain
        # OpenAPI has this keyword, and transformers writes it for the type hint `X | None`.
        return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain

    def _link(self, reference: str, resolver: Any) -> Node:
        try:
            target = resolver.lookup(reference)
        except referencing.exceptions.Unresolvable:
            if reference.startswith("#"):
                raise GrammarError(f"$ref {reference!r} points to nothing in the schema") from None
            self._unresolved.append(reference)
            return {UNRESOLVED: reference, "enum": []}
        if not isinstance(target.contents, dict | bool):
            raise GrammarError(f"$ref {reference!r} points to something that is not a schema")
        if id(target.contents) not in self._names:
            self._names[id(target.contents)] = f"#/$defs/n{len(self._targets)}"
            self._targets.append(target)
        return {"$ref": self._names[id(target.contents)]}


def _modern(node: Node, *, is_old: bool) -> Node:
    """One node's assertions in the keywords of draft 2020-12. Real schemas mix drafts freely."""
    if ancient := node.keys() & {"extends", "disallow", "divisibleBy"}:
        raise GrammarError(f"the draft 3 keyword `{min(ancient)}` is not supported")
    plain = {
        key: value
        for key, value in node.items()
        if key in ASSERTIONS and not (is_old and key == "prefixItems")
    }
    for key, value in plain.items():
        if (
            key.startswith(("min", "max"))
            and isinstance(value, float)
            and value.is_integer()
            and abs(value) < 2**53
        ):
            plain[key] = int(value)
    if isinstance(plain.get("items"), list):
        plain["prefixItems"], plain["items"] = plain["items"], node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(plain.get(exclusive), bool) and plain.pop(exclusive) and bound in plain:
            plain[exclusive] = plain.pop(bound)

    # Draft 3 says `"required": true` on the property itself.
    required, properties = plain.get("required", []), plain.get("properties")
    if isinstance(required, bool | list):
        marked = (
            [
                name
                for name, child in properties.items()
                if isinstance(child, dict) and child.get("required") is True
            ]
            if isinstance(properties, dict)
            else []
        )
        plain["required"] = [
            *dict.fromkeys([*(required if isinstance(required, list) else ()), *marked])
        ]
    says_nothing = {"required": [], "properties": {}, "prefixItems": [], "type": "any"}
    return {
        key: value
        for key, value in plain.items()
        if not (
            (key in says_nothing and value == says_nothing[key])
            or (key == "uniqueItems" and value is False)
        )
    }
