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
_PROMPT_TOKENS, _DECODED_TOKENS = 24, 64

Samples = list[tuple[str, Arrays]]
Kept = dict[tuple[str, bytes], Samples]  # By part and raw sample.


class Feeder:
    """For one set of data. `inputs` are what a raw sample has to be turned into first."""

    def __init__(self, generator: Generator, part: str, max_length: int | None, kept: Kept) -> None:
        """`kept` holds what one part's decoding gave for the next, which has the same raw samples."""
        self._kept = kept
        self._generator, self._generation, self._part = generator, generator.generation, part
        own = generator.inputs[self._generation.encoder or self._generation.prompt]
        first = next(each for each in own if role_of(each.name) in ("ids", "source"))
        self._is_text = role_of(first.name) == "ids"
        tokens = Tokens(positions=min(self._generation.context, max_length or USUAL_LENGTH))
        self.inputs = [first.replace(tokens=tokens) if self._is_text else first]
        self.continues_texts = not self._generation.encoder  # So any stretch of one is a sample.
        self._is_shared = self._generation.step == self._generation.prompt
        decoders = [self._generation.encoder and self._generation.prompt, self._generation.step]
        served = decoders[decoders.index(part) :] if part in decoders else []  # This part, and the next.
        room = _BESIDE_PROMPTS if self._is_shared else _FOR_OWN_GRAPH
        self._room = {each: np.array(room) for each in served if each}
        self._random = np.random.default_rng(0)

    def __call__(self, raw: Arrays) -> Iterator[tuple[str, Arrays]]:
        """Each with what tells it from the raw sample's others."""
        generation, tokens = self._generation, []
        if self._is_text:
            tokens = next(iter(raw.values())).tolist()
            raw = self._generator.feeds(generation.encoder or generation.prompt, tokens, {})
        if self._part == (generation.encoder or generation.prompt):
            yield "", raw
        if self._has_room(self._part):
            key = hashlib.sha256(b"".join(each.tobytes() for each in raw.values())).digest()
            kept = self._kept.get((self._part, key))
            for part, samples in [(self._part, kept)] if kept else self._decoded(raw, tokens):
                self._room[part] -= len(samples), sum(_size(feeds) for _, feeds in samples)
                self._kept[part, key] = samples
            yield from self._kept.pop((self._part, key), [])

    def _has_room(self, part: str | None) -> bool:
        return part in self._room and min(self._room[part]) > 0

    def _decoded(self, raw: Arrays, text: list[int]) -> Iterator[tuple[str, Samples]]:
        generator, generation = self._generator, self._generation
        known = generator.encode(raw) if generation.encoder else {}
        tokens = generator.start(known) if known else text[: min(len(text) // 2 + 1, _PROMPT_TOKENS)]
        calls = []
        for feeds, token in islice(generator.calls(tokens, known), _DECODED_TOKENS if known else _STEPS):
            calls.append((f" at token {len(tokens)}", feeds))
            if token in generation.ends and calls[1:]:
                break
            tokens = [*tokens, token]
        if known and self._part == generation.prompt:  # With all the tokens, of which its own are the first.
            yield self._part, [("", generator.feeds(self._part, tokens[: generation.context], known))]
        if self._has_room(generation.step) and not (known and self._is_shared) and (steps := calls[1:]):
            count = 1 if self._is_shared else np.clip(_STEP_BYTES // _size(steps[-1][1]), 1, _STEPS)
            chosen = sorted(self._random.permutation(len(steps))[:count])
            yield str(generation.step), [steps[each] for each in chosen]


def _size(feeds: Arrays) -> int:
    return sum(each.nbytes for each in feeds.values())
