"""Bearer tokens, what each may do, and short-lived passes that stand in for one in a download."""

import hashlib
import hmac
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from pydantic import SecretStr

from calibrant.errors import CalibrantError, SpecError
from calibrant.sources.boundary import Boundary
from calibrant.system.settings import Settings
from calibrant_api.token_file import Scope, TokenFile, is_token


@dataclass(frozen=True)
class Caller:
    name: str
    scopes: frozenset[Scope]
    names: tuple[str, ...] = ("*",)  # Patterns of the models that it may have to do with.
    key: bytes = b""  # Its token's digest.

    @cached_property
    def boundary(self) -> Boundary | None:
        return None if "*" in self.names else Boundary(token=self.name, names=self.names)

    def sees(self, name: str | None) -> bool:
        return self.boundary is None or self.boundary.sees(name)

    def require_name(self, name: str) -> None:
        if self.boundary and not self.boundary.sees(name):
            raise self.boundary.refusal()

    def require_scope(self, scope: Scope) -> None:
        if scope not in self.scopes:
            raise CalibrantError(
                "forbidden",
                f'the token "{self.name}" may only {" and ".join(sorted(self.scopes))}; use one with the '
                f"{scope} scope, which the operator grants in CALIBRANT_TOKENS_FILE",
            )

    def issue_pass(self, seconds: int, purpose: str) -> str:
        """Signed with the token, so that any replica can check it until that is revoked."""
        expiry = str(int(time.time()) + seconds)
        return f"{expiry}.{_sign(self.key, purpose, expiry)}"


ANYONE = Caller("anonymous", frozenset(get_args(Scope)))


class Tokens:
    """Digests are compared, so that every comparison takes the same time whatever a token's length."""

    def __init__(self, settings: Settings) -> None:
        plain: list[tuple[str, Scope, SecretStr]] = [
            *((f"read-token-{n}", "read", token) for n, token in enumerate(settings.read_tokens, 1)),
            *((f"submit-token-{n}", "submit", token) for n, token in enumerate(settings.submit_tokens, 1)),
        ]
        if settings.token:
            plain.append(("token", "submit", settings.token))
        if not all(is_token(token.get_secret_value().strip()) for _, _, token in plain):
            raise SpecError(
                "invalid_setting", "a token is blank, or holds spaces or characters that are not ASCII"
            )
        self._plain = [_caller(name, token, [scope]) for name, scope, token in plain]
        self._file = TokenFile(settings.tokens_file) if settings.tokens_file else None

    @property
    def required(self) -> bool:
        """Also while the file is empty, or removing the last token would let everyone in."""
        return bool(self._plain or self._file)

    def caller_with(self, token: str) -> Caller | None:
        offered = _digest(token)
        found = [caller for caller in self._callers() if hmac.compare_digest(caller.key, offered)]
        return found[-1] if found else None

    def caller_with_pass(self, offered: str, purpose: str) -> Caller | None:
        match = re.fullmatch(r"([0-9]{1,12})\.([0-9a-f]{64})", offered)
        if not match or int(match[1]) < time.time():
            return None
        found = [c for c in self._callers() if hmac.compare_digest(_sign(c.key, purpose, match[1]), match[2])]
        return found[-1] if found else None

    def _callers(self) -> Iterator[Caller]:
        yield from self._plain
        for each in self._file.current() if self._file else ():
            yield _caller(each.name, each.token, each.scopes, tuple(each.names))


def _caller(name: str, token: SecretStr, scopes: list[Scope], names: tuple[str, ...] = ("*",)) -> Caller:
    return Caller(name, frozenset(["read", *scopes]), names, _digest(token.get_secret_value().strip()))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _sign(key: bytes, purpose: str, expiry: str) -> str:
    return hmac.new(key, f"{purpose} until {expiry}".encode(errors="replace"), "sha256").hexdigest()
