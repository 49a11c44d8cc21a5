"""YAML and JSON as people save them.

A number is read as one only if it would be written back the same way. Otherwise it stays text, which a
numeric field converts and a text field keeps: `version: 10.10` is not 10.1, and `run: 007` is not 7.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import yaml

from calibrant.errors import SpecError
from calibrant.spec.parsing import check_structure, too_deep
from calibrant.system.text import decode

_TAG = "tag:yaml.org,2002:"
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def read_document(content: bytes) -> Any:
    """Read YAML or JSON in any Unicode encoding."""
    text = decode(content, errors="replace")
    try:
        document = read_json(text)
    except json.JSONDecodeError as fault:
        try:
            document = read_yaml(text)
        except SpecError:
            if not re.match(r'\s*{\s*["/]', text):
                raise
            raise SpecError("invalid_spec", f"line {fault.lineno} is not valid JSON: {fault.msg}") from None
    # Another encoding does no harm in a comment, but in a value it could stand for several things.
    if _UNDECODED in text and _UNDECODED in repr(document):
        raise SpecError("invalid_spec", "a value holds characters that are not UTF-8; save the file as UTF-8")
    return document


def read_json(text: str | bytes) -> Any:
    try:
        document = json.loads(
            text,
            object_pairs_hook=_unique,
            parse_float=_exact(float),
            parse_int=_exact(int),
            parse_constant=str,
        )
    except RecursionError:
        raise too_deep() from None
    check_structure(document)
    return document


def read_yaml(text: str) -> Any:
    # Text pasted from a web page is indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:,-])\xa0", lambda match: " " * len(match[0]), text)
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except RecursionError:
        raise too_deep() from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise SpecError("invalid_spec", f"{line}{error.problem}{_advice(error)}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise SpecError("invalid_spec", "this is not a YAML or JSON file") from None
    if len(documents) > 1:
        raise SpecError(
            "invalid_spec", f"there are {len(documents)} YAML documents, where one job is expected"
        )
    document = documents[0] if documents else None
    check_structure(document)
    return document


def _advice(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in (error.problem or ""):
        return "; YAML takes spaces, not tabs"
    if "alias" in f"{error.context} {error.problem}":
        return "; put a pattern that starts with * in quotes"
    if "double-quoted" in (error.context or ""):
        return "; put a Windows path in single quotes"
    return ""


def _exact(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return kind(text) if repr(kind(text)) == text else text
        except ValueError:
            return text

    return convert


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise SpecError("invalid_spec", f'"{key[:100]}" is given twice; keep one')
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def refuse(self, node: yaml.Node) -> NoReturn:
        tag = node.tag.replace(_TAG, "!!")
        raise SpecError("invalid_spec", f"line {node.start_mark.line + 1}: remove the tag {tag}")

    def construct_fields(self, node: yaml.Node) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            self.refuse(node)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value_node in node.value:
            where = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise SpecError("invalid_spec", f"{where}: a field's name has to be plain text")
            value = self.construct_object(value_node, deep=True)
            if key.tag == f"{_TAG}merge":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise SpecError("invalid_spec", f"{where}: << takes a mapping")
                    merged = base | merged
            elif key.value in own:
                raise SpecError("invalid_spec", f'{where}: "{key.value[:100]}" is given twice; keep one')
            else:
                own[key.value] = value
        return merged | own


def _scalar(convert: Callable[[str], Any]) -> Callable[[yaml.SafeLoader, Any], Any]:
    return lambda loader, node: convert(loader.construct_scalar(node))


_Loader.add_constructor(f"{_TAG}map", _Loader.construct_fields)
_Loader.add_constructor(f"{_TAG}int", _scalar(_exact(int)))
_Loader.add_constructor(f"{_TAG}float", _scalar(_exact(float)))
_Loader.add_constructor(f"{_TAG}bool", _scalar(lambda text: {"true": True, "false": False}.get(text, text)))
_Loader.add_constructor(f"{_TAG}timestamp", _scalar(str))
_Loader.add_constructor(f"{_TAG}value", _scalar(str))
for _kind in ("binary", "omap", "pairs", "set"):  # JSON has none of these.
    _Loader.add_constructor(_TAG + _kind, _Loader.refuse)
