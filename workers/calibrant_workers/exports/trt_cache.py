"""TensorRT's calibration cache: a header, then `name: hex` lines holding the float32 bits of amax / 127."""

import math
import re
import struct
import textwrap
from collections.abc import Mapping

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import version_numbers
from calibrant.system.text import decode

_HEADER = re.compile(r"(TRT-\d+-)?\w*Calibration\d?|TRT-\d+-\w+", re.IGNORECASE)
_BITS = re.compile(r"(?:0x)?([0-9a-f]{1,8})", re.IGNORECASE)
_SMALLEST_SCALE = 2.0**-126  # A GPU may flush anything smaller to zero.


def write_cache(ranges: Mapping[str, float], version: str) -> bytes:
    """Write amax by tensor for one TensorRT version, which ignores a file with another's header."""
    major, minor, patch, *_ = (*version_numbers(version), 0, 0)
    number = major * (10_000 if major >= 10 else 1_000) + minor * 100 + patch
    # trtexec expects this algorithm's name, whatever made the scales.
    lines = [f"TRT-{number}-EntropyCalibration2"]
    for name, amax in ranges.items():
        lines.append(f"{name}: {struct.pack('>f', max(amax / 127, _SMALLEST_SCALE)).hex()}")
    return "".join(f"{line}\n" for line in lines).encode()


def read_cache(content: bytes, name: str) -> dict[str, float]:
    """Return amax by tensor. `name` is what messages call the file."""
    text = textwrap.dedent(re.sub(r"\r*\n|\r", "\n", _decode(content, name)))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise _invalid(name, "it is empty")
    if not _HEADER.fullmatch(lines[0][1].strip()):
        raise _invalid(
            name, f"it starts with {lines[0][1][:60]!r}, not a header such as TRT-100400-EntropyCalibration2"
        )
    ranges: dict[str, float] = {}
    for number, line in lines[1:]:
        tensor, amax = _read_line(line, f"{name}, line {number}")
        if ranges.setdefault(tensor, amax) != amax:
            raise _invalid(f"{name}, line {number}", f'"{tensor}" already has another scale; keep only one')
    if not ranges:
        raise _invalid(name, "it has a header but no scales")
    return ranges


def _decode(content: bytes, name: str) -> str:
    try:
        return decode(content)
    except UnicodeDecodeError as error:
        raise _invalid(
            name, f"byte {error.start} is not UTF-8 text; is it a timing cache or an engine?"
        ) from None


def _read_line(line: str, place: str) -> tuple[str, float]:
    tensor, _, digits = line.rpartition(":")
    bits = _BITS.fullmatch(digits.strip())
    if not tensor or not bits:
        raise _invalid(place, f'expected "name: up to 8 hexadecimal digits" but found {line[:120]!r}')
    (scale,) = struct.unpack(">f", bytes.fromhex(bits[1].zfill(8)))
    if not math.isfinite(scale) or scale < 0:
        raise _invalid(
            place,
            f'the scale of "{tensor}" is {scale} ({bits[1]}), but a scale must be finite and not negative; '
            "delete the line to leave that tensor in float, or calibrate from data",
        )
    if len(bits[1]) < 7 and scale:  # Fewer digits would be a scale under 1e-37.
        raise _invalid(place, f'the scale of "{tensor}" ({bits[1]}) looks cut short')
    return tensor, abs(scale) * 127


def _invalid(place: str, reason: str) -> CalibrantError:
    return CalibrantError("invalid_cache", f"calibration cache {place}: {reason}")
