"""The binning kernel's launch shape, and its machine code."""

from functools import cache
from importlib.resources import files

from calibrant_workers.inference.nvrtc import compile_cubin

THREADS = 1024
BLOCKS_PER_SM = 1
LOADS = 4  # Of 16 bytes each, in flight for each thread.
TILE_BYTES = 16 * LOADS * THREADS
MAX_SEGMENTS = 160  # They are passed as the kernel's arguments, which have 4 KiB in all.


@cache
def build_kernels(capability: int) -> bytes:
    source = files(__package__).joinpath("binning.cu").read_text()
    constants = {
        "THREADS": THREADS,
        "BLOCKS_PER_SM": BLOCKS_PER_SM,
        "LOADS": LOADS,
        "MAX_SEGMENTS": MAX_SEGMENTS,
    }
    return compile_cubin(source, capability, constants)
