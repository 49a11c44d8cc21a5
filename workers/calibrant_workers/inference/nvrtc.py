"""Compiling CUDA source with NVRTC, which comes with the CUDA runtime's wheels, so workers need no nvcc."""

import ctypes

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from calibrant_workers.inference.device import cuda_unavailable


def compile_cubin(source: str, capability: int, constants: dict[str, int]) -> bytes:
    """Return machine code for one compute capability, given as major * 10 + minor."""
    try:
        nvrtc = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except DynamicLibNotFoundError as error:
        raise cuda_unavailable("NVRTC is not installed; it comes with onnxruntime-gpu[cuda]") from error
    flags = [f"--gpu-architecture=sm_{capability}", "--std=c++17"]
    flags += [f"-D{name}={value}" for name, value in constants.items()]
    arguments = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
    program = ctypes.c_void_p()

    def read(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"binning.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), arguments):
            log = read("ProgramLog").decode(errors="replace").strip("\0\n")
            raise cuda_unavailable(f"NVRTC cannot compile for sm{capability} ({log})")
        return read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
