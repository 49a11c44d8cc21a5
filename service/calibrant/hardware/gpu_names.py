"""GPU names as people, nvidia-smi and cluster labels write them."""

import difflib
import re

from calibrant.errors import SpecError

_NAMES = {
    70: "v100 v100s gv100 titanv volta",
    75: """t4 t4g rtx20xx rtx2060 rtx2070 rtx2080 gtx16xx gtx1630 gtx1650 gtx1660 titanrtx turing
           t400 t600 t1000 t1200 t2000 quadrortx3000 quadrortx4000 quadrortx5000 quadrortx6000 rtx8000""",
    80: "a100 a30 a800",
    86: """rtx30xx rtx3050 rtx3060 rtx3070 rtx3080 rtx3090 rtx2050 a2 a10 a10g a16 a40
           rtxa400 rtxa500 rtxa1000 a2000 a3000 a4000 a4500 a5000 a5500 a6000""",
    87: "orin",
    89: """l4 l2 l20 l40 l40s rtx40xx rtx4050 rtx4060 rtx4070 rtx4080 rtx4090 rtx4090d ada
           rtx500ada rtx1000ada rtx2000ada rtx3000ada rtx3500ada rtx4000ada rtx4500ada rtx5000ada
           rtx5880ada rtx6000ada""",
    90: "h100 h200 h20 h800 gh200 hopper",
    100: "b200 b100 gb200",
    103: "b300 gb300",
    110: "thor",
    120: """rtx50xx rtx5050 rtx5060 rtx5070 rtx5080 rtx5090 rtx5090d
            rtxpro1000 rtxpro2000 rtxpro3000 rtxpro4000 rtxpro4500 rtxpro5000 rtxpro6000""",
    121: "gb10",
}
_CAPABILITIES = {name: capability for capability, names in _NAMES.items() for name in names.split()}
_AMBIGUOUS = {
    "ampere": "a100 (sm80) or rtx30xx (sm86)",
    "blackwell": "b200 (sm100) or rtx50xx (sm120)",
    "rtx2000": '"RTX 2000 Ada" (sm89) or rtx20xx (sm75)',
    "rtx3000": '"Quadro RTX 3000" (sm75), "RTX 3000 Ada" (sm89) or rtx30xx (sm86)',
    "rtx4000": '"Quadro RTX 4000" (sm75), "RTX 4000 Ada" or rtx40xx (sm89)',
    "rtx5000": '"Quadro RTX 5000" (sm75), "RTX 5000 Ada" (sm89) or rtx50xx (sm120)',
    "rtx6000": '"Quadro RTX 6000" (sm75), "RTX 6000 Ada" (sm89) or "RTX PRO 6000" (sm120)',
}
_FAMILY = re.compile(r".*xx|volta|turing|ada|hopper")
_BEFORE_VOLTA = re.compile(r"[kmp]\d{1,4}|gtx(9|10)\d0|titanxp?|kepler|maxwell|pascal")
_BRAND = re.compile(r"\((r|tm)\)|nvidia|geforce|tesla|jetson|^gpu \d+:|\(uuid.*")
# Memory, form factor, partition and trim, none of which changes the compute capability.
_VARIANT = re.compile(
    r"""\bmig\b.* | (?<=\d\ )blackwell\b | \b(?:
        \d+\ ?g(i?b)? | \d+[qc] | \d+dc | hbm\d?e? | sxm\d? | pcie? | nvl\d* | dgxs? | fhhl | sff | ls | grid
        | laptop | mobile | gpu | generation | lovelace | server | workstation | founders | edition
        | with | max\ ?q | design | agx | nx | nano | shared | lhr | v2 | nvgpu
    )\b""",
    re.VERBOSE,
)


def parse_gpu(text: str) -> int:
    """Return a GPU's compute capability as major * 10 + minor: 86 for "RTX 3080", "sm_86" or "8.6"."""
    name = plain_name(text[:200])
    if number := re.fullmatch(r"(?:sm|cc|compute(?:capability)?)?(1\d|[1-9])\.?(\d)[af]?", name):
        capability = int(number[1] + number[2])
        if capability in _NAMES:
            return capability
        if capability < min(_NAMES):
            raise _too_old(text)
        nearest = min(_NAMES, key=lambda known: abs(known - capability))
        raise SpecError("unknown_gpu", f'unknown compute capability "{text}"; did you mean "sm{nearest}"?')
    if known := _known_name(name):
        return _CAPABILITIES[known]
    if name in _AMBIGUOUS:
        raise SpecError("unknown_gpu", f'the GPU "{text}" is ambiguous; write {_AMBIGUOUS[name]}')
    if _BEFORE_VOLTA.fullmatch(name.removeprefix("quadro")):
        raise _too_old(text)
    raise SpecError(
        "unknown_gpu",
        f'unknown GPU "{text}"; did you mean "{_nearest(name)}"? '
        "A compute capability, such as sm86, works too",
    )


def card_of(text: str) -> str | None:
    """Return "rtx3080" for "NVIDIA GeForce RTX 3080", and None for a family such as "rtx30xx" or "sm86"."""
    known = _known_name(plain_name(text[:200]))
    return None if not known or _FAMILY.fullmatch(known) else known


def _known_name(name: str) -> str | None:
    # "3080" is clear enough, but "a1000" is as likely a slip for a100 as the RTX A1000.
    spellings = (
        name,
        re.sub(r"^(?=\d|pro)", "rtx", name),
        name.removeprefix("quadro"),
        name.removeprefix("rtx"),
    )
    return next((each for each in spellings if each in _CAPABILITIES), None)


def plain_name(text: str) -> str:
    words = re.sub(r"[\s_®™\u2010-\u2015-]+", " ", _BRAND.sub(" ", text.lower()))
    name = re.sub(r"(ti)?(super)?$", "", re.sub(r"[ ()]", "", _VARIANT.sub("", words)))
    return re.sub(r"^([rg]tx\d\d)(?:00series|series|x0)?$", r"\1xx", name)


def _nearest(name: str) -> str:
    def likeness(known: str) -> float:
        matcher = difflib.SequenceMatcher(None, name, known)
        return matcher.ratio() + matcher.quick_ratio()  # The second forgives swapped characters.

    return max(_CAPABILITIES, key=likeness)


def _too_old(text: str) -> SpecError:
    return SpecError("unsupported_gpu", f'the GPU "{text}" is too old; the oldest target is v100 (sm70)')
