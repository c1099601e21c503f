"""What `--model` names: its published weights, and a tiny seeded checkpoint of its family.

transformers builds and saves the tiny one, so the suite needs to know nothing about the family.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from conformance_tests.kit.models.checkpoints import Model, load_real_model, seeded_weight
from conformance_tests.kit.models.recipes import POISON
from conformance_tests.kit.models.shrinking import shrunk, with_every_expert_chosen
from conformance_tests.kit.models.tokenizer import write_tokenizer
from conformance_tests.kit.subject import Subject
from fd_backends.contract import ModelError
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.support.multimodal import text_options


class GivenModel:
    """The model of `--model`: a hub name, a folder, or only a file with its config."""

    def __init__(self, name: str, families: Mapping[str, Any], root: Path) -> None:
        self._name, self._root = name, root
        self._written: dict[str, Model] = {}
        if (path := Path(name).expanduser()).is_file():
            raw = ModelFiles(path.parent, None).read(path.name) or {}
            self.has_weights = False
        else:
            raw = ModelFiles(name, None).config(None)
            self.has_weights = not path.is_dir() or any(path.glob("*.safetensors"))
        self._config = text_options(raw)
        if not (isinstance(named := self._config.get("architectures"), list) and named):
            raise ModelError(f"the config of {name} must name its family in `architectures`")
        self.architecture = str(named[0])
        self.family = families.get(self.architecture)
        """The registered family, if there is one. A vendor's own runner needs none."""

    @cached_property
    def published(self) -> Model:
        """The checkpoint as it is. It is downloaded if need be."""
        return load_real_model(self._name)

    def tiny(self, dtype: str = "float32", *, poisoned: bool = False) -> Model:
        """Its config, shrunk for this type, with seeded weights. One embedding may be NaN."""
        config, kind = self._tiny_config, "shrunk"
        if dtype != "float32" and (changed := with_every_expert_chosen(config)) != config:
            config, kind = changed, f"{kind}, with every expert chosen"
        if poisoned:
            config, kind = config | {"tie_word_embeddings": False}, f"{kind}, poisoned"
        if kind not in self._written:
            self._written[kind] = self._write(kind, config, poisoned=poisoned)
        return self._written[kind]

    @cached_property
    def _tiny_config(self) -> dict[str, Any]:
        config = dict(getattr(self.family, "option_defaults", {})) | self._config
        parsed = self._parse(config)
        return shrunk(config, parsed.to_dict()) | {"model_type": parsed.model_type}

    def _parse(self, config: Mapping[str, Any]) -> Any:
        import transformers

        named = getattr(self.family, "config_class", None)
        options = {key: value for key, value in config.items() if key != "model_type"}
        try:
            kind = named or transformers.CONFIG_MAPPING[config["model_type"]]
            kind = getattr(transformers, kind) if isinstance(kind, str) else kind
            return kind.from_dict(copy.deepcopy(options))
        except Exception as error:  # transformers checks values with many exception types.
            raise ModelError(
                f"transformers, which is the reference, cannot read the config of {self._name}: "
                f"{' '.join(repr(error).split())}"
            ) from error

    def _write(self, kind: str, config: Mapping[str, Any], *, poisoned: bool) -> Model:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                self._parse(config), dtype=torch.float32, trust_remote_code=False
            )
            _seed(model)
            if poisoned:
                model.get_input_embeddings().weight[POISON] = math.nan
            model.to(torch.bfloat16).save_pretrained(folder := self._root / kind)
        (folder / "config.json").write_text(json.dumps(config))
        write_tokenizer(folder)
        return Model(f"{self._name}, {kind}", folder)


def _seed(model: Any) -> None:
    """Give every stored tensor values at which a mistake shows, and rounding stays small."""
    import torch

    # A tied tensor is filled once, under its first name.
    for name, tensor in {id(t): (n, t) for n, t in reversed(_stored(model))}.values():
        values = torch.from_numpy(seeded_weight(name, tuple(tensor.shape)))
        if "norm" in name and name.endswith("weight") and not tensor.any():
            values -= 1  # It starts at zero because the norm adds 1.
        tensor.copy_(values)
    for module in model.modules():
        scale, size = getattr(module, "scaling", None), getattr(module, "head_dim", None)
        queries = getattr(module, "q_norm", None) or getattr(module, "q_proj", None)
        # A trained model's queries make up for an unusual scale of its attention scores.
        if scale and size and queries and not 0.5 < (gain := scale * math.sqrt(size)) < 2:
            getattr(queries, "weight", torch.empty(0)).div_(gain)


def _stored(model: Any) -> list[tuple[str, Any]]:
    tensors = model.state_dict(keep_vars=True).items()
    return [(name, one) for name, one in tensors if one.is_floating_point() and one.ndim]


@dataclasses.dataclass(kw_only=True)
class SubjectOfGivenModel(Subject):
    """A subject whose checks run on the given model's tiny form, in place of the usual model."""

    given: GivenModel

    @property
    def model(self) -> Model:
        """The shrunk model."""
        return self.given.tiny(self.precision[0])

    @property
    def poisoned_model(self) -> Model:
        """The shrunk model, with one token whose embedding is NaN."""
        return self.given.tiny(self.precision[0], poisoned=True)


def with_given_model(subject: Subject, given: GivenModel) -> Subject:
    """The subject on the given model. The check fails if the backend lacks its family."""
    subject.judge.require(
        given.architecture in subject.architectures,
        "the architecture of --model",
        "one that the backend runs; install the plugin that registers it",
        given.architecture,
    )
    if subject.dtype == "float16" and getattr(given.family, "overflows_float16", False):
        pytest.skip("the family's published models overflow float16")
    shared = {field.name: getattr(subject, field.name) for field in dataclasses.fields(Subject)}
    return SubjectOfGivenModel(**shared, given=given)
