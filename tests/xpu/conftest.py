"""The XPU backend is tested with the fixtures of the Paddle ops."""

from tests.ops.paddle.conftest import kernels_of, llm_on

__all__ = ["kernels_of", "llm_on"]
