"""Kinds of command-line values."""

import argparse
import math

from calibrant.errors import SpecError


def non_negative(text: str) -> float:
    try:
        if math.isfinite(number := float(text)) and number >= 0:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'"{text}" is not a number of 0 or more')


def parse_pairs(flag: str, pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise SpecError("invalid_arguments", f'{flag} takes a name, "=" and a value, not "{pair}"')
    return dict(pair.split("=", 1) for pair in pairs)
