"""The graphs of a generative model, as Optimum writes them: what their inputs are for, and their profiles."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant.errors import CalibrantError
from calibrant.spec.shapes import Profile, ShapeRange
from calibrant_workers.graph.branches import conditionals, inline_branch, name_values_apart
from calibrant_workers.graph.default_spans import MOST_SCORES, MOST_VALUES
from calibrant_workers.graph.editing import Editor
from calibrant_workers.signature import PAST, PRESENT, OutputSpec, TensorSpec

LOGITS = "logits"
Sizes = tuple[int, int, int]  # Of a profile's min, opt and max.

_SWITCH = "use_cache_branch"
_USUAL_TOKENS = 128
_ROLES = {
    "input_ids": "ids",
    "decoder_input_ids": "ids",
    "token_type_ids": "types",
    "position_ids": "positions",
    "cache_position": "positions",
    "attention_mask": "mask",
    "decoder_attention_mask": "mask",
    "input_features": "source",
    "encoder_hidden_states": "source",
    "encoder_attention_mask": "source",
}


def role_of(name: str) -> str | None:
    """A `source` comes from the encoder, or is its own input."""
    return ("source" if ".encoder." in name else "past") if name.startswith(PAST) else _ROLES.get(name)


def can_feed(inputs: Sequence[TensorSpec]) -> bool:
    """Whether a text of any length gives all of these."""
    return all(
        (role := role_of(each.name))
        and each.shape
        and (not isinstance(each.shape[0], int) or each.shape[0] == 1)
        and (role != "past" or len(each.length_axes) == 1)
        for each in inputs
    )


def take_branch(model: ir.Model, *, with_past: bool) -> ir.Model:
    """Turn a merged decoder, in place, into one of the two that it was merged from."""
    graph = model.graph
    node = next((n for n in conditionals(model) if n.inputs[0] and n.inputs[0].name == _SWITCH), None)
    if node is None:
        raise CalibrantError("invalid_model", f'the merged decoder has no If on "{_SWITCH}"; export it again')
    name_values_apart(model)
    inline_branch(model, Editor(model), node, with_past)
    for value in list(graph.outputs):  # A step gives placeholders for the caches that stay as they are.
        if with_past and (name := value.name or "").startswith(PRESENT) and ".encoder." in name:
            graph.outputs.remove(value)
    RemoveUnusedNodesPass()(model)
    for value in [each for each in graph.inputs if not each.uses()]:
        graph.inputs.remove(value)
    return model


def longest_prompt(outputs: Sequence[OutputSpec], batch: int, heads: int, past: int = 0) -> int:
    """An engine keeps room for its greatest shape, and each token has logits, and a score for every other."""
    width = max(each.size(2) for each in outputs if not each.name.startswith(PRESENT))
    scores = min(MOST_SCORES, MOST_VALUES / heads) / batch
    return max(
        int(min((math.sqrt(past**2 + 4 * scores) - past) / 2, MOST_VALUES / (batch * max(width, 1)))), 1
    )


def up_to(most: int) -> Sizes:
    return 1, min(_USUAL_TOKENS, most), most


def profile_for(inputs: Sequence[TensorSpec], batch: int, new: Sizes, past: Sizes, source: Sizes) -> Profile:
    """For so many `new` tokens after so many in the caches. The sum, which a mask has, holds at every end."""
    lengths = {"past": past, "mask": tuple(np.add(new, past).tolist()), "source": source}

    def bounds(tensor: TensorSpec) -> ShapeRange:
        shape, length = tensor.shape or [], lengths.get(role_of(tensor.name) or "", new)
        axes = [
            (size,) * 3 if isinstance(size, int) else length if axis or len(shape) == 1 else (1, batch, batch)
            for axis, size in enumerate(shape)
        ]
        low, usual, high = map(list, zip(*axes, strict=True))
        return ShapeRange(min=low, opt=usual, max=high)

    return {tensor.name: bounds(tensor) for tensor in inputs if tensor.is_dynamic}
