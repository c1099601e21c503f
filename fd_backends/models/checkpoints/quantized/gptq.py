"""GPTQ, whose codes are packed along the inputs and whose groups may be scattered (`desc_act`)."""

from __future__ import annotations

from typing import Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError, QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.quantized.base import (
    AUTO_ROUND_NOTES,
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
    unpack,
)

INERT_OPTIONS: Final = (
    # How the checkpoint was calibrated, and which kernels its writer would run it with.
    "act_group_aware", "cache_block_outputs",
    "damp_auto_increment", "damp_percent", "disable_exllama", "exllama_config",
    "max_input_length", "meta", "model_file_base_name", "model_name_or_path", "model_seqlen",
    "module_name_preceding_first_block", "mse", "pad_token_id", "static_groups", "tokenizer",
    "true_sequential", "use_cuda_fp16", "use_exllama",
    *AUTO_ROUND_NOTES,
    # Which modules are quantized, which their tensors show.
    "lm_head", "modules_in_block_to_quantize", "modules_to_not_convert",
)  # fmt: skip
_PER_MODULE: Final = {"bits", "group_size", "sym", "desc_act", "mse", "damp_percent"}


class Gptq(CheckpointFormat):
    """Reads the checkpoints of GPTQModel, AutoGPTQ and auto-round."""

    method = "gptq"

    def __init__(self, options: Options) -> None:
        self._subtracted_by_word = "gptqmodel" in str(options.take("meta"))
        self._widths = (4, 8) if self._subtracted_by_word else (2, 3, 4, 8)
        self._bits = bits = options.choose("bits", "w_bit", "wbits", among=self._widths)
        size = options.group_size("group_size", "q_group_size", default=128)
        self._layout = options.choose(
            "checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq"
        )
        symmetric = options.choose("sym", among=(True, False), default=False)
        self._scattered = options.choose("desc_act", among=(True, False), default=False)
        options.choose("pack_dtype", among=["int32"], default="int32")
        options.choose("data_type", among=["int"], default="int")
        overrides = options.take("dynamic", default={})
        if not isinstance(overrides, dict) or any(
            not isinstance(own, dict) or own.keys() - _PER_MODULE for own in overrides.values()
        ):
            raise options.refusal("dynamic", overrides, f"overrides of {sorted(_PER_MODULE)}")
        self._scattered |= any(own.get("desc_act") for own in overrides.values())
        self._varies = any(overrides.values())
        """Whether a module may have other sizes than the config's. Its tensors then show them."""
        own_sizes = (own.get("group_size") for own in overrides.values())
        self._sizes = {size, *(one for one in own_sizes if isinstance(one, int))}
        options.finish(*INERT_OPTIONS, "backend")
        self.usual = QuantizedFormat(
            codes="int8" if bits == 8 else "int4",
            group_size=size,
            scale_format="float16",
            has_zeros=self._varies or not symmetric or bits < 4,
        )

    def open(self, module: Module) -> QuantizedMatrix | None:
        if not module.has("qweight"):
            return None
        words, outputs = module.expect("qweight", ["I32"], None, None)
        bits = self._bits
        if self._varies:
            count, zero_words = module.expect("qzeros", ["I32"], None, None)
            if (bits := 32 * zero_words // outputs) not in self._widths:
                raise ModelError(
                    f"{module.name} has codes of {bits} bits; supported: {self._widths}"
                )
        inputs = words * 32 // bits
        if self._varies and module.has("g_idx"):
            size = -(-inputs // count)
        else:
            size = module.group_size(self._sizes, inputs)
        count = -(-inputs // size)
        module.expect("qzeros", ["I32"], count, -(-outputs * bits // 32))
        if self._scattered:
            module.expect("g_idx", ["I32", "I64"], inputs)
        format = QuantizedFormat(
            codes="int8" if bits == 8 else "int4",  # Narrower codes are widened.
            group_size=size,
            scale_format=module.expect_scales("scales", count, outputs),
            has_zeros=self.usual.has_zeros,
        )

        def read(rows: slice) -> QuantizedRows:
            zeros = self._zeros(module, bits, rows)
            if not format.has_zeros and (zeros != format.zero).any():
                raise ModelError(
                    f"{module.name}.qzeros gives zero points other than {format.zero}, though "
                    f"quantization_config has sym=true. Its checkpoint_format={self._layout!r} "
                    "may be wrong: 'gptq' stores each zero point less 1, and 'gptq_v2' as it is"
                )
            return QuantizedRows(
                unpack(module.read("qweight", slice(words), rows).T, bits),
                module.read("scales", slice(count), rows).T,
                zeros if format.has_zeros else None,
            )

        groups = module.scattered_groups("g_idx", inputs, size, count)
        return QuantizedMatrix(
            shape=(outputs, inputs), format=format, read=read, scattered_groups=groups
        )

    def _zeros(self, module: Module, bits: int, rows: slice) -> NDArray[np.uint8]:
        """The first version of the format stores each zero point less 1, so that 0 wraps around.

        GPTQModel subtracts from the whole word, where a 0 borrows from the next field.
        """
        words = module.read("qzeros")
        if self._layout == "gptq_v2":
            zeros = unpack(words, bits)
        elif self._subtracted_by_word:
            zeros = unpack(words + np.int32(0x11111111 if bits == 4 else 0x01010101), bits)
        else:
            zeros = ((unpack(words, bits) + 1) & ((1 << bits) - 1)).astype(np.uint8)
        return zeros[:, rows].T
