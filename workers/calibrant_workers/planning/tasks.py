"""The task that a model's outputs show beyond doubt. Shapes alone never do."""

from collections.abc import Mapping

from calibrant.spec.metrics import Metric
from calibrant_workers.evaluation.labels.charset import METADATA_KEY
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.evaluation.metrics.layouts import SCORE_OPS, detection_format, find_output
from calibrant_workers.planning.ultralytics import BOX_TASKS
from calibrant_workers.signature import OutputSpec, TensorSpec

_POOLING_OPS = ("Div", "GlobalAveragePool", "LayerNormalization", "ReduceMean", "Tanh")
_IMAGENET_CLASSES = (1000, 1001)
_LEAST_ANCHORS = 1000


def certain_tasks(signature: Signature, metadata: Mapping[str, str]) -> list[Metric]:
    has_tokens = any(map(_is_tokens, signature.inputs))
    has_pictures = not has_tokens and any(map(_is_pictures, signature.inputs))
    if has_pictures and _detects(signature.outputs, metadata):
        first = signature.outputs[0]
        if layout := detection_format(signature.outputs, first, {}, metadata):
            return [Metric(type="detection", output=first.name, format=layout)]
    # Hugging Face gives this name to the sound that its CTC models read.
    spells = METADATA_KEY in metadata or any(each.name == "input_values" for each in signature.inputs)
    sequence = "tokens" if has_tokens else "ctc" if spells else None
    found = [(_task(each, has_pictures, sequence), each.name) for each in signature.outputs]
    return [Metric(type=kind, output=name) for kind, name in found if kind]


def _task(output: OutputSpec, has_pictures: bool, sequence: str | None) -> str | None:
    rank, is_float = len(output.shape or ()), output.dtype.startswith("float")
    if output.entries_axis is not None or output.parts:
        return None
    if rank in (2, 3) and is_embedding(output, by_width=False):
        return "embedding"
    is_chosen = output.last_op == "ArgMax"
    has_scores = is_float and (output.last_op in SCORE_OPS[:2] or output.is_named("logit|prob"))
    if rank == 2 or (rank == 4 and (output.size(2), output.size(3)) == (1, 1)):
        is_imagenet = is_float and has_pictures and output.size(1) in _IMAGENET_CLASSES
        # A sigmoid for each class marks several at once, of which top-1 says little.
        if (has_scores or is_imagenet) and output.size(1) != 1 and output.last_op != "Sigmoid":
            return "classification"
        return "classification" if is_chosen and output.size(1) == 1 else None
    if rank == 1 and is_chosen:
        return "classification"
    if has_pictures and ((rank == 4 and (has_scores or output.is_named("seg"))) or (rank > 2 and is_chosen)):
        return "segmentation"
    return sequence if rank == 3 and has_scores and output.size(-1) != 1 else None


def _detects(outputs: list[OutputSpec], metadata: Mapping[str, str]) -> bool:
    first, boxes = outputs[0], find_output(outputs, "boxes")
    is_yolo = bool(first.parts) and len(first.shape or ()) == 3
    return (
        metadata.get("task") in BOX_TASKS
        or (len(outputs) > 1 and boxes is not None and boxes.is_named("box"))
        or (is_yolo and max(first.size(1), first.size(2)) >= _LEAST_ANCHORS)
    )


def _is_tokens(tensor: TensorSpec) -> bool:
    is_size = "size" in tensor.name or "shape" in tensor.name
    return tensor.dtype in ("int32", "int64") and len(tensor.shape or ()) == 2 and not is_size


def _is_pictures(tensor: TensorSpec) -> bool:
    shape = tensor.shape or ()
    return len(shape) == 4 and bool({shape[1], shape[3]} & {1, 3, 4})


def is_embedding(output: OutputSpec, *, by_width: bool = True) -> bool:
    """Vectors and class scores look alike, so this goes by the name, the last operator and the width."""
    if (
        not output.dtype.startswith("float")
        or output.last_op in SCORE_OPS
        or output.is_named("logit|prob|class|score")
    ):
        return False
    width = output.size(-1)
    if output.last_op == "LpNormalization" or (output.last_op == "Div" and width >= 64 and width != 1000):
        return True
    is_round = width % 16 == 0 if output.last_op in _POOLING_OPS else width >= 128 and width % 64 == 0
    return output.is_named("embed|feat|pool|hidden|vector") or (
        by_width and bool(width) and is_round and not output.parts
    )


def as_flag(metric: Metric) -> str:
    return f"--metric {metric.type}{f',format={metric.format}' if metric.format else ''},max_drop=1"
