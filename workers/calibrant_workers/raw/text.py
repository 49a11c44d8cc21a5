"""Turning texts, or pairs of them, into a model's inputs with a Hugging Face tokenizer."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess
from calibrant.system.text import decode
from calibrant_workers.arrays import Array
from calibrant_workers.graph.text_inputs import ROBERTA_PAD, USUAL_LENGTH, role_of
from calibrant_workers.raw.lengths import fixed_length
from calibrant_workers.shards.errors import DamageError
from calibrant_workers.signature import TensorSpec, Tokens
from calibrant_workers.wording import listing

PADDED_TOGETHER = 8
_MOST_CHARACTERS = 1 << 20  # That are tokenized at once.
_PAD_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")


def open_tokenizer(content: bytes, name: str) -> tuple[Any, Any]:
    """As the file describes it, and compiled for use."""
    try:
        tokenizer = Tokenizer.from_str(decode(content))
        return tokenizer, tokenizer.compile()
    except Exception as error:  # Its errors share no base class.
        cause = f"{name} is not a Hugging Face tokenizer.json ({str(error)[:200]})"
        raise CalibrantError("invalid_preprocess", f"{cause}; save_pretrained writes one") from None


class TextEncoder:
    def __init__(self, content: bytes, name: str, inputs: list[TensorSpec], steps: Preprocess) -> None:
        tokenizer, self._tokenizer = open_tokenizer(content, name)
        self._inputs = {each: role_of(each) for each in (tensor.name for tensor in inputs)}
        self._dtypes = {tensor.name: tensor.dtype for tensor in inputs}
        ids = [tensor for tensor in inputs if self._inputs[tensor.name] == "ids"]
        if len(ids) != 1 or "int" not in ids[0].dtype or any(len(each.shape or "NT") > 2 for each in inputs):
            shown = listing([f"{each.name} {each.shown_shape}" for each in inputs])
            raise CalibrantError(
                "invalid_preprocess",
                f"a tokenizer gives ids, a mask, token types and positions, but the model takes {shown}; "
                "save its inputs as .npz, or for a decoder give its folder as the model",
            )
        length, tokens = fixed_length(ids[0], steps), ids[0].tokens or Tokens()
        # As in transformers, the file gives the sides. Its lengths are those of whoever used it last.
        own, cutting = tokenizer.padding or self._usual_padding(), tokenizer.truncation or Truncation(1)
        self._padding = Padding(own.direction, own.pad_id, length=length)
        # XLM-R's tokenizer also serves models that count from 0, so there only the model can tell.
        is_roberta = own.pad_id == ROBERTA_PAD and (tokens.skips_padding or b'"RobertaProcessing"' in content)
        self._first = self._first_position(steps, is_roberta=is_roberta)
        limit = tokens.positions and tokens.positions - self._first
        if limit and (length or 0) > limit:
            cause = f"max_length is {length}, but the model has positions for {limit} tokens"
            raise CalibrantError("invalid_preprocess", f"{cause}; lower it")
        limits = [each for each in (length or steps.max_length, limit) if each]
        longest = min(limits, default=max(cutting.max_length, USUAL_LENGTH))
        self._truncation = Truncation(longest, direction=cutting.direction)

    def _usual_padding(self) -> Any:
        return Padding(pad_id=next(filter(_is_known, map(self._tokenizer.token_to_id, _PAD_TOKENS)), 0))

    def _first_position(self, steps: Preprocess, *, is_roberta: bool) -> int:
        takes_positions = "positions" in self._inputs.values()
        if steps.first_position is None:
            return ROBERTA_PAD + 1 if is_roberta and takes_positions else 0
        if not takes_positions:
            raise CalibrantError("invalid_preprocess", "the model takes no positions; remove first_position")
        return steps.first_position

    def _positions(self, mask: list[int]) -> Array:
        """RoBERTa's family gives padding the position before the first. The others count on through it."""
        if self._first:
            return np.asarray(np.cumsum(mask) * mask + self._first - 1)
        return np.asarray(np.maximum(np.arange(len(mask)) - np.argmax(mask), 0))

    def __call__(self, texts: list[Any]) -> list[dict[str, Array]]:
        """The samples, all of one length."""
        encodings = self._encodings(texts, self._padding, self._truncation)

        def values(encoding: Any, role: str) -> Any:
            return (
                self._positions(encoding.attention_mask) if role == "positions" else getattr(encoding, role)
            )

        return [
            {name: np.array(values(each, role), self._dtypes[name]) for name, role in self._inputs.items()}
            for each in encodings
        ]

    def windows(self, text: str | tuple[str, ...]) -> Iterator[dict[str, Array]]:
        """All of a text's ids, in samples of the greatest length. Each begins as a text does, with BOS."""
        [(name, dtype)], starts = self._dtypes.items(), range(0, len(text), _MOST_CHARACTERS)
        longest = self._truncation.max_length
        for start in starts:  # A pair is taken whole.
            ids, added = (each.ids for each in self._encodings([text[start : start + starts.step], ""]))
            opening = [*takewhile(added.__contains__, ids[: min(len(added), longest - 1)])]
            size = longest - len(opening)
            for first in range(len(opening), len(ids), size):
                yield {name: np.array(opening + ids[first : first + size], dtype)}

    def _encodings(self, texts: list[Any], padding: Any = None, truncation: Any = None) -> Any:
        try:
            return self._tokenizer.encode_batch(texts, padding=padding, truncation=truncation)
        except Exception as error:
            raise CalibrantError("invalid_preprocess", f"the tokenizer fails: {str(error)[:200]}") from None


def as_text(cells: tuple[Any, ...], *, in_windows: bool) -> str | tuple[str, ...]:
    for cell in cells:
        if not isinstance(cell, str) or not cell.strip():
            raise DamageError("it has no text")
        if len(cell) > _MOST_CHARACTERS and not in_windows:
            raise DamageError(f"it has over {_MOST_CHARACTERS:,} characters")
        if cell.encode(errors="replace").decode() != cell:
            raise DamageError("it is not valid Unicode")
    return cells if len(cells) > 1 else cells[0]


def _is_known(number: int | None) -> bool:
    return number is not None
