"""The scorer for a metric's type, and the metric that a model's outputs call for."""

from importlib.metadata import entry_points

from calibrant.errors import CalibrantError
from calibrant.spec.metrics import PLUGIN_GROUP, Metric, unknown_metric
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Scorer, Signature
from calibrant_workers.evaluation.metrics.classification import Classification
from calibrant_workers.evaluation.metrics.ctc import Ctc
from calibrant_workers.evaluation.metrics.detection import Detection
from calibrant_workers.evaluation.metrics.embedding import Embedding
from calibrant_workers.evaluation.metrics.layouts import SCORE_OPS, detection_format
from calibrant_workers.evaluation.metrics.plugin import Plugin
from calibrant_workers.evaluation.metrics.segmentation import Segmentation
from calibrant_workers.evaluation.metrics.tokens import Tokens
from calibrant_workers.signature import OutputSpec

_SCORERS: dict[str, type[Scorer]] = {
    scorer.__name__.lower(): scorer
    for scorer in (Classification, Detection, Segmentation, Embedding, Tokens, Ctc)
}
_POOLING_OPS = ("Div", "GlobalAveragePool", "LayerNormalization", "ReduceMean", "Tanh")


def scorer_for(metric: PlannedMetric, signature: Signature) -> Scorer:
    if (kind := metric.spec.type) in _SCORERS:
        return _SCORERS[kind](metric, signature)
    installed = entry_points(group=PLUGIN_GROUP)
    if kind in installed.names:
        return Plugin(metric, signature, installed[kind])
    raise CalibrantError("unknown_metric", unknown_metric(kind, installed.names))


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


def suggest_metric(signature: Signature) -> Metric | None:
    first = signature.outputs[0]
    rank, pictures = len(first.shape or ()), [each for each in signature.inputs if len(each.shape or ()) == 4]
    has_tokens = any(
        each.dtype in ("int32", "int64") and len(each.shape or ()) == 2 for each in signature.inputs
    )
    if rank in (2, 3) and is_embedding(first):
        return Metric(type="embedding")
    if pictures and (layout := detection_format(signature.outputs, first, {})):
        return Metric(type="detection", format=layout)
    if first.entries_axis is not None:
        return None
    if rank == 3:
        is_mask = pictures and not first.dtype.startswith("float")
        return Metric(type="segmentation" if is_mask else "tokens" if has_tokens and not pictures else "ctc")
    if rank == 4 and (first.size(2), first.size(3)) != (1, 1):
        return Metric(type="segmentation")
    return Metric(type="classification") if rank in (1, 2, 4) else None


def as_flag(metric: Metric) -> str:
    return f"--metric {metric.type}{f',format={metric.format}' if metric.format else ''},max_drop=1"
