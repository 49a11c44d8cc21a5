"""Greedy decoding through a model's parts, each call's caches feeding the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np
from onnxruntime import InferenceSession

from calibrant.errors import CalibrantError
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.generation import Generation
from calibrant_workers.graph.decoders import LOGITS, role_of
from calibrant_workers.inference.collector import ModelFailedError, explain_failure
from calibrant_workers.signature import PAST, PRESENT, TensorSpec


@dataclass(frozen=True)
class Generator:
    generation: Generation
    inputs: Mapping[str, Sequence[TensorSpec]]  # By part.
    session: Callable[[str], InferenceSession]

    def feeds(self, part: str, tokens: Sequence[int], known: Arrays, past: int = 0) -> Arrays:
        """For one text, of which the caches in `known` hold the first `past` tokens."""

        def values(tensor: TensorSpec) -> Array:
            shape, role = tensor.shape or [], role_of(tensor.name)
            if tensor.name in known:
                return known[tensor.name]
            if role in ("past", "source"):
                return np.zeros([1, *(size if isinstance(size, int) else 0 for size in shape[1:])])
            by_role = {
                "ids": np.array(tokens[past:]),
                "types": np.zeros(len(tokens) - past),
                "positions": np.arange(past, len(tokens)),
                "mask": np.ones(len(tokens)),
            }
            return by_role[role or ""].reshape((1, -1)[-len(shape) :])

        return {each.name: values(each).astype(each.dtype, copy=False) for each in self.inputs[part]}

    def encode(self, feeds: Arrays) -> Arrays:
        assert self.generation.encoder is not None
        states = next(iter(self._run(self.generation.encoder, feeds).values()))
        mask = feeds.get("attention_mask", np.ones(states.shape[:2]))
        return {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    def start(self, known: Arrays) -> list[int]:
        """The tokens before the text, with the likeliest language."""
        generation, tokens = self.generation, list[int]()
        for token in generation.start:
            choices = list(generation.languages.values()) if token is None else [token]
            if choices[1:]:
                scores = self._run(generation.prompt, self.feeds(generation.prompt, tokens, known))[LOGITS]
                choices = [choices[scores[0, -1, choices].argmax()]]
            tokens += choices
        return tokens

    def calls(self, prompt: Sequence[int], known: Arrays) -> Iterator[tuple[Arrays, int]]:
        """Each call's inputs and the token that it chose, until the context is full."""
        generation, tokens, past = self.generation, list(prompt), 0
        part, banned = generation.prompt, generation.suppressed + generation.suppressed_first
        while len(tokens) <= generation.context:
            outputs = self._run(part, feeds := self.feeds(part, tokens, known, past))
            scores = outputs[LOGITS][0, -1]
            scores[[each for each in banned if each < len(scores)]] = -np.inf
            if generation.step:
                caches = (name for name in outputs if name.startswith(PRESENT))
                known = known | {PAST + name.removeprefix(PRESENT): outputs[name] for name in caches}
                part, past = generation.step, len(tokens)
            tokens.append(int(scores.argmax()))
            banned = generation.suppressed
            yield feeds, tokens[-1]

    def continuation(self, prompt: Sequence[int], known: Arrays, most: int) -> list[int]:
        tokens = (token for _, token in islice(self.calls(prompt, known), most))
        return list(takewhile(lambda token: token not in self.generation.ends, tokens))

    def _run(self, part: str, feeds: Arrays) -> Arrays:
        session = self.session(part)
        try:
            results = session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if isinstance(failure := explain_failure(error), ModelFailedError):
                raise CalibrantError("data_mismatch", f"{part} fails in decoding: {failure}") from error
            raise failure from error
        return dict(zip((each.name for each in session.get_outputs()), results, strict=True))
