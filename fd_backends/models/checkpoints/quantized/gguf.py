"""What the config says of a quantized GGUF file. The file itself has each tensor's type."""

from __future__ import annotations

from fd_backends.contract import QuantizedFormat
from fd_backends.models.checkpoints.quantized.base import CheckpointFormat, Module, Options


class Gguf(CheckpointFormat):
    """No safetensors module has this format: `checkpoints/gguf` reads the file."""

    method = "gguf"
    usual = QuantizedFormat(codes="int4", group_size=32, scale_format="float16")
    int8_activations = mixes_types = True

    def __init__(self, options: Options) -> None:
        options.finish()

    def open(self, module: Module) -> None:
        return None
