"""The binning kernel's launch shape, and its machine code. NVRTC compiles it, so workers need no nvcc."""

from functools import cache
from importlib.resources import files

from cuda.bindings import nvrtc

from calibrant_workers.inference.device import cuda_unavailable

THREADS = 1024
BLOCKS_PER_SM = 1
LOADS = 4  # Of 16 bytes each, in flight for each thread.
TILE_BYTES = 16 * LOADS * THREADS
MAX_SEGMENTS = 160  # They are passed as the kernel's arguments, which have 4 KiB in all.


def shared_rows(capability: int) -> int:
    """Every GPU has 48 KiB of shared memory. Those since Ampere have 99, and a data centre's 163 or more."""
    return 45 if capability < 80 else 128 if capability in (80, 90, 100, 103) else 72


def shared_bytes(capability: int) -> int:
    return 1024 * (shared_rows(capability) + 3)  # The rest is the rows' index.


@cache
def build_kernels(capability: int) -> bytes:
    source = files(__package__).joinpath("binning.cu").read_bytes()
    constants = {
        "THREADS": THREADS,
        "BLOCKS_PER_SM": BLOCKS_PER_SM,
        "LOADS": LOADS,
        "SHARED_ROWS": shared_rows(capability),
        "SHARED_BYTES": shared_bytes(capability),
        "MAX_SEGMENTS": MAX_SEGMENTS,
    }
    flags = [f"--gpu-architecture=sm_{capability}", "--std=c++17"]
    flags += [f"-D{name}={value}" for name, value in constants.items()]
    try:
        _, program = nvrtc.nvrtcCreateProgram(source, b"binning.cu", 0, [], [])
    except RuntimeError as error:
        raise cuda_unavailable("NVRTC is not installed; it comes with onnxruntime-gpu[cuda]") from error
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise cuda_unavailable(f"NVRTC cannot compile for sm{capability} ({log[:-1].decode().strip()})")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
