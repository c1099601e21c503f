"""What the readers of all quantized formats share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Floats, Ints, ModelError, QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.formats import FORMATS, StoredTensors

AUTO_ROUND_NOTES: Final = (
    "amp", "autoround_version", "batch_size", "block_name_to_quantize", "dataset",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
    "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "model_free",
    "nsamples", "provider", "quant_block_list", "scale_dtype", "seqlen", "to_quant_block_names",
    "train_bs",
)  # fmt: skip
"""What AutoRound writes into each of its exports about how it calibrated them."""
ACTIVATION_OPTIONS: Final = (
    "act_bits",
    "act_data_type",
    "act_dynamic",
    "act_group_size",
    "act_sym",
)
"""How AutoRound would round activations. Only `act_bits` is read."""


@dataclass(frozen=True, kw_only=True, slots=True)
class QuantizedMatrix:
    """One module's quantized weight, with its columns as the checkpoint has them.

    Unlike in a `QuantizedSource`, its groups may have any size, and need not be consecutive.
    """

    shape: tuple[int, int]
    format: QuantizedFormat
    read: Callable[[slice], QuantizedRows]
    """Reads some rows. They have one code for each input."""
    scattered_groups: Ints | None = None
    """The group of each input, if that is not its number divided by the group size."""
    columns: Ints | None = None
    """For a GGUF type, whose rows are read as they are stored: the column of each input, if that is
    not its number."""
    tensors: tuple[str, ...] = ()
    """The stored tensors that it is made of."""

    def groups(self) -> Ints:
        """Return the group of each input."""
        if self.scattered_groups is not None:
            return self.scattered_groups
        return np.arange(self.shape[1], dtype=np.int32) // self.format.group_size

    def dequantize(self, rows: slice) -> Floats:
        """Return some rows of the weight that it stands for."""
        if self.format.is_gguf:
            values = self.read(rows).dequantize(self.format)
            return values if self.columns is None else values[:, self.columns]
        (codes, scales, zeros), groups = self.read(rows), self.groups()
        if not np.isfinite(scales).all():
            raise ModelError(f"the scales beside {self.tensors[0]} hold NaN or infinity")
        each = QuantizedRows(codes, scales[:, groups], None if zeros is None else zeros[:, groups])
        return each.dequantize(self.format)


class CheckpointFormat(ABC):
    """One value of `quant_method`. Making one checks the rest of `quantization_config`."""

    method: str
    usual: QuantizedFormat
    """The format that the config announces, for dummy weights. A `group_size` of 0 is a row."""
    rounds_activations = False
    """Whether the checkpoint was made for an engine that also rounds activations."""
    int8_activations = False
    """Whether those have 8 bits, and the weights' codes allow a product of integers."""
    mixes_types = False
    """Whether modules that share their input may be stored in different types."""
    only_experts = False
    """Whether all other weights are floats, which the option `quantization` may then round."""

    @abstractmethod
    def open(self, module: Module) -> QuantizedMatrix | None:
        """Check a module's tensors and return its weight, or None if that is not quantized."""

    def open_stack(self, module: Module) -> Mapping[str, QuantizedMatrix]:
        """Do the same for a module that holds all of a layer's experts.

        Each matrix is named as its module would be, were the experts stored one by one.
        """
        return {}


class Options:
    """Reads one block of `quantization_config`, and refuses by name what no reader asks for."""

    def __init__(self, values: object, place: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{place} must be a JSON object, not {values!r:.60}")
        self._unread, self._place = dict(values), place

    def take(self, *names: str, default: Any = None) -> Any:
        """Return an option that has these alternative names."""
        given = [value for name in names if (value := self._unread.pop(name, None)) is not None]
        if any(value != given[0] for value in given):
            raise ModelError(f"{self._place} gives {' and '.join(names)} different values: {given}")
        return given[0] if given else default

    def choose(self, *names: str, among: Collection[Any], default: Any = None) -> Any:
        """Return an option that must have one of a few values."""
        value = self.take(*names, default=default)
        value = value.lower() if isinstance(value, str) else value
        if value not in [*among]:
            raise self.refusal(names[0], value, ", ".join(map(repr, among)))
        return value

    def group_size(self, *names: str, default: int | None = None) -> int:
        """Return a group size. A checkpoint's -1, for whole rows, becomes 0."""
        size = self.take(*names, default=default)
        if type(size) is not int or not (size == -1 or 0 < size < 1 << 30):
            raise self.refusal(names[0], size, "a positive integer, or -1")
        return max(size, 0)

    def block(self, name: str) -> tuple[int, int]:
        """Return the rows and columns that share a scale."""
        sizes = self.take(name)
        if not (isinstance(sizes, list) and len(sizes) == 2) or any(
            type(size) is not int or not 0 < size < 1 << 30 for size in sizes
        ):
            raise self.refusal(name, sizes, "two positive integers")
        return sizes[0], sizes[1]

    def refusal(self, name: str, value: object, supported: str) -> ModelError:
        """Make the error for a value that is not supported."""
        return ModelError(f"{self._place} has {name}={value!r:.60}; supported: {supported}")

    def finish(self, *inert: str) -> None:
        """Refuse any other option that is on. `inert` names those that cannot change a result."""
        for name, value in self._unread.items():
            if value and name not in inert:
                raise ModelError(f"{self._place} has {name}={value!r:.60}, which is not supported")


class Module:
    """The stored tensors under one module's name. It remembers which of them were asked for."""

    def __init__(self, stored: StoredTensors, name: str) -> None:
        self.name, self._stored = name, stored
        self.used: list[str] = []

    def has(self, tensor: str) -> bool:
        """Tell whether the module has this tensor."""
        return f"{self.name}.{tensor}" in self._stored.shapes

    def dtype(self, tensor: str) -> Any:
        """Return a tensor's type, or None if there is no such tensor."""
        return self._stored.dtypes.get(f"{self.name}.{tensor}")

    def expect(self, tensor: str, dtypes: Collection[str], *shape: int | None) -> tuple[int, ...]:
        """Check a tensor's type and shape, and return the shape. None stands for any size."""
        name = f"{self.name}.{tensor}"
        if not self.has(tensor):
            raise ModelError(f"the checkpoint lacks {name}, which its quantized weight needs")
        if (dtype := self.dtype(tensor)) not in dtypes:
            raise ModelError(f"{name} is stored as {dtype}; supported: {', '.join(dtypes)}")
        found = self._stored.shapes[name]
        if len(found) != len(shape) or any(
            not size or wanted not in (None, size)
            for size, wanted in zip(found, shape, strict=True)
        ):
            implied = ", ".join("any" if size is None else str(size) for size in shape)
            raise ModelError(
                f"{name} has the shape {list(found)}, but quantization_config and the module's "
                f"other tensors imply [{implied}]"
            )
        self.used.append(name)
        return found

    def expect_scales(self, tensor: str, *shape: int) -> Any:
        """Check a tensor of scales and return its type. One that fills one column may be flat."""
        found = self._stored.shapes.get(f"{self.name}.{tensor}", shape)
        flat = shape[1] == 1 and len(found) < 2 and np.prod(found) == shape[0]
        self.expect(tensor, [*FORMATS.values()], *(found if flat else shape))
        return self.dtype(tensor)

    def group_size(self, sizes: Collection[int], inputs: int) -> int:
        """Of the config's group sizes, the one that fits this module's zero points."""
        possible = {min(size if size > 0 else inputs, inputs) for size in sizes}
        if len(possible) > 1:
            count, _ = self.expect("qzeros", ["I32"], None, None)
            possible = {size for size in possible if -(-inputs // size) == count}
            if len(possible) != 1:
                raise ModelError(
                    f"{self.name} has {count} groups of {inputs} inputs, which must fit exactly "
                    f"one of quantization_config's group sizes, {sorted(sizes)}"
                )
        return possible.pop()

    def skip(self, *tensors: str) -> None:
        """Note tensors that are of no use here, such as the scales of rounded activations."""
        self.used += [f"{self.name}.{tensor}" for tensor in tensors if self.has(tensor)]

    def read(self, tensor: str, *at: slice) -> NDArray[Any]:
        """Read a part of a tensor, or without slices all of it."""
        name = f"{self.name}.{tensor}"
        return self._stored.read(name, at or tuple(slice(n) for n in self._stored.shapes[name]))

    def scattered_groups(self, tensor: str, inputs: int, size: int, count: int) -> Ints | None:
        """Read the group of each input, if the module stores that and it is not the usual one."""
        if not self.has(tensor):
            return None
        self.expect(tensor, ["I32", "I64"], inputs)
        groups = self.read(tensor)
        if (groups == -1).all():  # compressed-tensors saves this if it never ordered the inputs.
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise ModelError(f"{self.name}.{tensor} names a group outside 0 to {count - 1}")
        return None if (groups == np.arange(inputs) // size).all() else groups.astype(np.int32)


def unpack(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """Split the int32 along the last axis into fields of 8 bits or fewer, the lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    if bits != 4:  # Fields of 3 bits run on from one word into the next.
        stream = np.unpackbits(octets, axis=-1, bitorder="little")
        stream = stream[..., : stream.shape[-1] // bits * bits]
        fields = stream[..., ::bits].copy()
        for bit in range(1, bits):
            fields |= stream[..., bit::bits] << bit
        return fields
    pairs = octets.astype(np.uint16)  # Each byte's high half moves into a byte of its own.
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
