# mypy: ignore-errors
"""The kernel of the Triton probe. Triton compiles it from this file's text."""

import triton
import triton.language as tl


@triton.jit
def fill(out):
    indexes = tl.arange(0, 256)
    tl.store(out + indexes, indexes * indexes + 1)
