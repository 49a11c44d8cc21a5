"""Turning texts, or pairs of them, into a model's inputs with a Hugging Face tokenizer."""

from typing import Any

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess
from calibrant_workers.raw.lengths import fixed_length
from calibrant_workers.shards.column import Array
from calibrant_workers.shards.errors import DamageError
from calibrant_workers.signature import TensorSpec
from calibrant_workers.wording import listing

PADDED_TOGETHER = 8
_USUAL_LENGTH = 512
_MOST_CHARACTERS = 1 << 20
_PAD_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")
# By a part of an input's name. Any other takes the ids.
_ROLES = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}


class TextEncoder:
    def __init__(self, content: bytes, name: str, inputs: list[TensorSpec], steps: Preprocess) -> None:
        try:
            tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
            self._tokenizer = tokenizer.compile()
        except Exception as error:  # Its errors share no base class.
            cause = f"{name} is not a Hugging Face tokenizer.json ({str(error)[:200]})"
            raise CalibrantError("invalid_preprocess", f"{cause}; save_pretrained writes one") from None
        self._inputs = {each: _role(each) for each in (tensor.name for tensor in inputs)}
        self._dtypes = {tensor.name: tensor.dtype for tensor in inputs}
        ids = [tensor for tensor in inputs if self._inputs[tensor.name] == "ids"]
        if len(ids) != 1 or "int" not in ids[0].dtype or any(len(each.shape or "NT") > 2 for each in inputs):
            shown = listing([f"{each.name} {each.shown_shape}" for each in inputs])
            raise CalibrantError(
                "invalid_preprocess",
                f"a tokenizer gives ids, a mask, token types and positions, but the model takes {shown}; "
                "save its inputs as .npz",
            )
        length = fixed_length(ids[0], steps)
        own, cutting = tokenizer.padding, tokenizer.truncation
        pad_id = (
            own.pad_id if own else next(filter(_is_known, map(self._tokenizer.token_to_id, _PAD_TOKENS)), 0)
        )
        self._padding = Padding(pad_id=pad_id, length=length, **({"direction": own.direction} if own else {}))
        self._truncation = Truncation(
            length or steps.max_length or (cutting and cutting.max_length) or _USUAL_LENGTH
        )

    def __call__(self, texts: list[Any]) -> list[dict[str, Array]]:
        """The samples, all of one length."""
        try:
            encodings = self._tokenizer.encode_batch(
                texts, padding=self._padding, truncation=self._truncation
            )
        except Exception as error:
            raise CalibrantError("invalid_preprocess", f"the tokenizer fails: {str(error)[:200]}") from None

        def values(encoding: Any, role: str) -> Any:
            is_given = role != "positions"
            return (
                getattr(encoding, role) if is_given else np.maximum(np.cumsum(encoding.attention_mask) - 1, 0)
            )

        return [
            {name: np.array(values(each, role), self._dtypes[name]) for name, role in self._inputs.items()}
            for each in encodings
        ]


def as_text(cells: tuple[Any, ...]) -> str | tuple[str, ...]:
    for cell in cells:
        if not isinstance(cell, str) or not cell.strip():
            raise DamageError("it has no text")
        if len(cell) > _MOST_CHARACTERS:
            raise DamageError(f"it has over {_MOST_CHARACTERS:,} characters")
        if cell.encode(errors="replace").decode() != cell:
            raise DamageError("it is not valid Unicode")
    return cells if len(cells) > 1 else cells[0]


def _role(name: str) -> str:
    return next((role for part, role in _ROLES.items() if part in name.lower()), "ids")


def _is_known(number: int | None) -> bool:
    return number is not None
