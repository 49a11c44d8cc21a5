"""Ways to spoil bytes, JSON and numbers."""

import random
import re

EXTREMES = [0, 1, -1, 2, 255, 2**16, 2**20, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1, 10**400]
_TOKENS = [
    *(b"", b"\0", b"\n", b"\r", b" ", b",", b":", b"'", b'"', b"(", b")", b"[", b"]", b"{", b"}", b"-", b"x"),
    *(b"9", b"\xff\xfe", b"\xed\xa0\x80", b"\\ud800", b"null", b"True", b"NaN", b"1e999", b"../", b"PK"),
]
_VALUES = [None, True, "", "F32", 0.5, float("nan"), [], [[]], {}, {"array": ""}, *EXTREMES]


class Spoiler(random.Random):
    """Each layer of a file is spoilt only now and then, so that the ones inside it are reached too."""

    def sometimes(self, usual, *others):
        return self.choice(others) if self.random() < 0.15 else usual

    def spoilt(self, content, chance=0.3):
        content = bytearray(content)
        while self.random() < chance:
            chance = 0.4
            # Headers lie at the ends.
            at = self.choice([self.randrange(-160, 160), self.getrandbits(30)]) % (len(content) + 1)
            self.choice([self._flip, self._cut, self._token, self._field, self._digits, self._run])(
                content, at
            )
        return bytes(content)

    def spoilt_json(self, value):
        if self.random() < 0.03:
            return self.choice(_VALUES)
        if isinstance(value, dict):
            return {key: self.spoilt_json(each) for key, each in value.items() if self.random() > 0.01}
        return [self.spoilt_json(each) for each in value] if isinstance(value, list) else value

    def _flip(self, content, at):
        content[at : at + 1] = self.randbytes(1)

    def _cut(self, content, at):
        del content[at : at + self.choice([1, 8, 512, len(content)])]

    def _token(self, content, at):
        content[at : at + self.randrange(3)] = self.choice(_TOKENS)

    def _field(self, content, at):
        width = self.choice([2, 4, 8])
        content[at : at + width] = (self.choice(EXTREMES) % 256**width).to_bytes(width, "little")

    def _digits(self, content, at):
        if found := re.compile(rb"\d+").search(content, at):
            content[found.start() : found.end()] = b"%d" % self.choice(EXTREMES)

    def _run(self, content, at):
        content[at:at] = self.choice(_TOKENS) * self.choice([100, 5000, 100_000])
