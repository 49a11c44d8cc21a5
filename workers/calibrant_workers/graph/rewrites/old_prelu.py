"""Keep a PRelu's slopes on the channels. Up to opset 6 they belong there, and later on the last axis."""

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import is_op

LAST_OPSET = 6


def keep_slopes_on_channels(model: ir.Model) -> None:
    """After conversion from such an opset. Needs inferred shapes."""
    editor = Editor(model)
    for node in [node for node in model.graph if is_op(node, "PRelu")]:
        source, slopes = node.inputs
        if source is None or slopes is None or source.shape is None or slopes.shape is None:
            raise CalibrantError(
                "opset_conversion",
                f'node "{node.name}" (PRelu) means another axis after opset {LAST_OPSET}, and its rank is '
                "not known; export the model again at opset 17 or later",
            )
        if len(slopes.shape) == 1 and len(source.shape) > 2:
            axes = np.arange(1, len(source.shape) - 1, dtype=np.int64)
            node.replace_input_with(1, editor.before(node, "Unsqueeze", slopes, axes))
