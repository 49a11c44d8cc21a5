"""The file of named tokens, which is followed as it changes."""

import logging
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, ValidationError, model_validator

from calibrant.errors import SpecError
from calibrant.record import Options
from calibrant.spec.documents import read_document
from calibrant.spec.fields import AnyCase, AsText, AsWords
from calibrant.spec.names import tidy_name
from calibrant.spec.parsing import explain

Scope = Literal["read", "submit", "promote"]
_log = logging.getLogger(__name__)


def is_token(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]+", text))


def _check_token(token: SecretStr) -> SecretStr:
    if not is_token(text := token.get_secret_value().strip()):
        raise ValueError("it is blank, or holds spaces or characters that are not ASCII")
    return SecretStr(text)


def _check_pattern(pattern: str) -> str:
    if not (name := pattern.replace("*", "x")) or name != tidy_name(name):
        raise ValueError("a pattern is a model's name, in which * stands for anything")
    return pattern


class NamedToken(Options):
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,100}$"), AsText]
    token: Annotated[SecretStr, AfterValidator(_check_token), AsText]
    scopes: Annotated[list[Annotated[Scope, AnyCase]], Field(min_length=1), AsWords]
    # Left empty it is refused, since that could as well mean no model as every one.
    names: Annotated[
        list[Annotated[str, AfterValidator(_check_pattern), AsText]], Field(min_length=1), AsWords
    ] = ["*"]


class _Document(Options):
    tokens: list[NamedToken]

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        owners: dict[SecretStr, NamedToken] = {}
        for each in self.tokens:
            if (first := owners.setdefault(each.token, each)) is not each:
                raise ValueError(f'"{first.name}" and "{each.name}" have the same token; give each its own')
        return self


class TokenFile:
    """A fault at the start is an error. After that it is logged, and the last good tokens stay."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._content = path.read_bytes()
        except OSError as error:
            raise self._fault(str(error.strerror)) from None
        self._tokens = self._parse(self._content)

    def current(self) -> list[NamedToken]:
        """Times and sizes can miss a change, so the content is compared. A missing file grants nothing."""
        try:
            content = self._path.read_bytes()
        except OSError:
            content = b""
        if content != self._content:
            self._content = content
            try:
                self._tokens = self._parse(content)
                _log.info("tokens_reloaded", extra={"tokens": len(self._tokens)})
            except SpecError as error:
                _log.error("tokens_not_reloaded", extra={"error": error.message})
        return self._tokens

    def _parse(self, content: bytes) -> list[NamedToken]:
        try:
            document = read_document(content) or {}
            fields = document if isinstance(document, dict) else {"tokens": document}
            return _Document.model_validate(fields | {"tokens": fields.get("tokens") or []}).tokens
        except ValidationError as error:
            raise self._fault(explain(error.errors(include_input=False), _Document)) from None
        except SpecError as error:
            raise self._fault(error.message) from None

    def _fault(self, cause: str) -> SpecError:
        return SpecError("invalid_setting", f"CALIBRANT_TOKENS_FILE, {self._path}: {cause}")
