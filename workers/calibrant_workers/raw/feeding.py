"""From a text or a clip to the inputs of one part of a generative model, by running the float model."""

import hashlib
from collections.abc import Iterator
from itertools import islice

import numpy as np

from calibrant.system.settings import MIB
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.generator import Generator
from calibrant_workers.graph.decoders import role_of
from calibrant_workers.graph.text_inputs import USUAL_LENGTH
from calibrant_workers.signature import Tokens

# The most samples and bytes that decoding adds to a set of data. A step holds all of its caches.
_FOR_OWN_GRAPH = 512, 512 * MIB
_BESIDE_PROMPTS = 16, 24 * MIB  # These show the same layers already, at every token.
_STEP_BYTES, _STEPS = 32 * MIB, 8  # From one text.
_KEPT_BYTES = 512 * MIB
_PROMPT_TOKENS, _DECODED_TOKENS = 24, 64


class Feeder:
    """For one set of data. `inputs` are what a raw sample has to be turned into first."""

    def __init__(
        self, generator: Generator, part: str, max_length: int | None, encoded: dict[bytes, Arrays]
    ) -> None:
        """`encoded` keeps the encoder's results for the next part, which has the same samples."""
        self._encoded = encoded
        self._generator, self._generation, self._part = generator, generator.generation, part
        own = generator.inputs[self._generation.encoder or self._generation.prompt]
        first = next(each for each in own if role_of(each.name) in ("ids", "source"))
        self._is_text = role_of(first.name) == "ids"
        tokens = Tokens(positions=min(self._generation.context, max_length or USUAL_LENGTH))
        self.inputs = [first.replace(tokens=tokens) if self._is_text else first]
        self.continues_texts = not self._generation.encoder  # So any stretch of one is a sample.
        self._is_shared = self._generation.step == self._generation.prompt
        self._samples, self._bytes = _BESIDE_PROMPTS if self._is_shared else _FOR_OWN_GRAPH
        self._random = np.random.default_rng(0)

    def __call__(self, raw: Arrays) -> Iterator[tuple[str, Arrays]]:
        """Each with what tells it from the raw sample's others."""
        generation, tokens = self._generation, []
        if self._is_text:
            tokens = next(iter(raw.values())).tolist()
            raw = self._generator.feeds(generation.encoder or generation.prompt, tokens, {})
        if self._part == (generation.encoder or generation.prompt):
            yield "", raw
        if self._part in (generation.step, generation.encoder and generation.prompt) and self._has_room:
            for place, feeds in self._decoded(raw, tokens):
                self._samples, self._bytes = self._samples - 1, self._bytes - _size(feeds)
                yield place, feeds

    @property
    def _has_room(self) -> bool:
        return self._samples > 0 and self._bytes > 0

    def _encode(self, raw: Arrays) -> Arrays:
        key = hashlib.sha256(b"".join(each.tobytes() for each in raw.values())).digest()
        known = self._encoded.get(key) or self._generator.encode(raw)
        if len(self._encoded) * _size(known) < _KEPT_BYTES:
            self._encoded[key] = known
        return known

    def _decoded(self, raw: Arrays, text: list[int]) -> Iterator[tuple[str, Arrays]]:
        generator, generation = self._generator, self._generation
        known = self._encode(raw) if generation.encoder else {}
        tokens = generator.start(known) if known else text[: min(len(text) // 2 + 1, _PROMPT_TOKENS)]
        calls = []
        for feeds, token in islice(generator.calls(tokens, known), _DECODED_TOKENS if known else _STEPS):
            calls.append((f" at token {len(tokens)}", feeds))
            if token in generation.ends and calls[1:]:
                break
            tokens = [*tokens, token]
        if known and self._part == generation.prompt:  # With all the tokens, of which its own are the first.
            yield "", generator.feeds(self._part, tokens[: generation.context], known)
        elif steps := calls[1:]:
            count = 1 if self._is_shared else np.clip(_STEP_BYTES // _size(steps[-1][1]), 1, _STEPS)
            yield from (steps[each] for each in sorted(self._random.permutation(len(steps))[:count]))


def _size(feeds: Arrays) -> int:
    return sum(each.nbytes for each in feeds.values())
