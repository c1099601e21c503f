"""The public surface as data: for each name, command and route, a list of facts.

A fact is a parameter, a flag or an abstract method. One with "=" is optional, so it may be added.
A parameter that can be given by position starts with its number.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import tempfile
import typing
from pathlib import Path

import msgspec
import typer.main

from conformance_tests.kit.models.checkpoints import Models
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import LLM, EngineOptions
from fd_backends.cli.app import app
from fd_backends.engine import Request
from fd_backends.plugins import discover
from fd_backends.plugins import specs as hook_specs
from fd_backends.server import ServerOptions, create_app
from tools.documented import ROOT, SPECIFIED_BY_DOCSTRINGS, shown_words

OPTIONS = {field.name for field in dataclasses.fields(EngineOptions)}
REQUEST_FIELDS = {"request_id", "prompt_token_ids"}


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("fd_backends")


def _parameters(function):
    facts = []
    taken = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    taken = [p for p in taken if not p.name.startswith("_")]
    for number, p in enumerate(taken):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            facts.append(f"{'*' if p.kind is p.VAR_POSITIONAL else '**'}=")
            if keywords := re.fullmatch(r"Unpack\[(\w+)\]", str(p.annotation)):
                names = function.__globals__[keywords[1]].__annotations__
                facts += [f"{name}=None" for name in names]
            continue
        opaque = _is_ours(p.default) and not isinstance(p.default, int | str)
        shown = type(p.default).__name__ if opaque else repr(p.default)
        default = "" if p.default is p.empty else f"={shown}"
        facts.append(f"{number}:" * (p.kind is not p.KEYWORD_ONLY) + p.name + default)
    return facts


def _members(kind):
    """Its attributes without a leading underscore, whether declared or set by `__init__`."""
    names = set()
    for base in filter(_is_ours, kind.__mro__):
        names |= {*inspect.get_annotations(base), *vars(base)}
        if "__init__" in vars(base) and not _is_record(base) and _is_ours(base.__init__):
            names |= {*re.findall(r"self\.(\w+)(?=[:,]| =)", inspect.getsource(base.__init__))}
    return {name for name in names if not name.startswith("_") or name == "__enter__"}


def _is_record(kind):
    return dataclasses.is_dataclass(kind) or issubclass(kind, (tuple, msgspec.Struct))


def _describe_class(name, kind, public):
    if issubclass(kind, enum.Enum):
        yield name, [f"{member.name}={member.value!r}" for member in kind]
        return
    if kind is Request:  # Only the engine makes one, and its other fields are the engine's own.
        yield name, []
        yield from ((f"{name}.{one}", []) for one in _members(kind) & REQUEST_FIELDS)
        yield f"{name}.wait()", _parameters(kind.wait)
        return
    bases = [base for base in kind.__mro__[1:] if base in (*public, ValueError)]
    facts = [f"abstract {method}" for method in sorted(getattr(kind, "__abstractmethods__", ()))]
    facts += [f"base {base.__name__}=" for base in bases]
    made = _is_record(kind) or _is_ours(kind.__init__)
    yield name, facts + (_parameters(kind) if made else [])
    fields = inspect.signature(kind).parameters if _is_record(kind) else ()
    for member in _members(kind).difference(fields, *map(_members, bases)):
        if inspect.isroutine(method := getattr(kind, member, None)) and callable(method):
            yield f"{name}.{member}()", _parameters(method)
        else:
            yield f"{name}.{member}", []


def _python():
    found = {}
    for path in sorted(ROOT.glob("fd_backends*/**/__init__.py"), key=lambda path: len(path.parts)):
        if "__all__" in path.read_text():
            module = importlib.import_module(".".join(path.parent.relative_to(ROOT).parts))
            found |= {f"{module.__name__}.{n}": getattr(module, n) for n in module.__all__}
    classes = {}
    for name, thing in found.items():
        if inspect.isclass(thing) and _is_ours(thing):
            classes.setdefault(thing, name)
    for name, thing in found.items():
        if inspect.isclass(thing) and thing in classes:
            if classes[thing] == name:
                yield from _describe_class(name, thing, classes)
            else:
                yield name, [f"is={classes[thing]}"]
        elif inspect.isfunction(thing):
            yield f"{name}()", _parameters(thing)
        elif typing.get_origin(thing) is typing.Literal:
            yield name, [f"{value}=" for value in typing.get_args(thing)]
        else:
            yield name, [f"value={thing}"] * isinstance(thing, int)


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield (
            f"fd-backends {name}",
            [
                flag + ("" if option.required else f"={option.default!r}")
                for option in command.params
                for flag in (*option.opts, *option.secondary_opts)
            ],
        )


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        model = Models(Path(folder))[RECIPES["llama"]]
        with LLM(model.folder, backend="cpu") as llm:
            options = ServerOptions(model_names=("m",), api_keys=("k",), weights_dir=model.folder)
            served = create_app(llm.engine, options)
    for path, methods in served.openapi()["paths"].items():
        for method in methods:
            yield f"{method.upper()} {path}", []


def _plugins():
    plugins = discover()
    for name, hook in vars(hook_specs).items():
        if name.startswith("fd_backends_"):
            yield f"hook {name}()", _parameters(hook)
    for name in plugins.backends:
        yield f"backend {name}", []
    for name, make in plugins.sampling_hooks.items():
        yield f"sampling hook {name}()", _parameters(make)


def current():
    return dict(sorted([*_python(), *_commands(), *_routes(), *_plugins()]))


def documented(surface):
    """The part of a surface that a user's page or an example shows."""
    words = shown_words()

    def is_shown(name):
        kind, _, rest = name.removesuffix("()").rpartition(" ")
        if kind:  # A command, route, hook or backend.
            return rest in words
        parts = rest.split(".")
        if rest.startswith(f"{SPECIFIED_BY_DOCSTRINGS}."):
            return parts[2] in words
        classes = [part for part in parts[:-1] if part[0].isupper()]
        return {*classes, parts[-1].replace("__enter__", "close")} <= words

    def is_kept(name, fact):
        word = re.sub(r"^(\d+:|base |abstract )", "", fact).partition("=")[0]
        is_required, as_keyword = "=" not in fact, word.removeprefix("--").replace("-", "_")
        # docs/usage.md says that each option is also a flag.
        is_option = word.startswith("--") and as_keyword in OPTIONS & words
        return is_required or is_option or word in words or name.startswith(SPECIFIED_BY_DOCSTRINGS)

    return {
        name: [fact for fact in facts if is_kept(name, fact)]
        for name, facts in surface.items()
        if is_shown(name)
    }


def unrecorded(recorded, now):
    """What the docs show, and the snapshot lacks."""
    shown = documented(now).items()
    return [name for name, facts in shown if name not in recorded or {*facts} - {*recorded[name]}]


def breaks(released, now):
    """What would stop a program or plugin that was written for `released`."""
    found = [f"{name} is gone" for name in released if name not in now]
    for name in released.keys() & now.keys():
        old, new = set(released[name]), set(now[name])
        # What was required may become optional.
        kept = new | {fact.partition("=")[0] for fact in new}
        lost = {fact for fact in old - kept if not fact.startswith("abstract ")}
        found += [f"{name} has lost {fact}" for fact in lost]
        found += [f"{name} now requires {fact}" for fact in new - old if "=" not in fact]
    return sorted(found)
