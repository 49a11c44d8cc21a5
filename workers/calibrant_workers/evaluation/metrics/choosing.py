"""The scorer for a metric's type."""

from importlib.metadata import entry_points

from calibrant.errors import CalibrantError
from calibrant.spec.metrics import PLUGIN_GROUP, unknown_metric
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Scorer, Signature
from calibrant_workers.evaluation.metrics.classification import Agreement, Classification
from calibrant_workers.evaluation.metrics.ctc import Ctc
from calibrant_workers.evaluation.metrics.detection import Detection
from calibrant_workers.evaluation.metrics.embedding import Embedding
from calibrant_workers.evaluation.metrics.grouping import ByGroup
from calibrant_workers.evaluation.metrics.perplexity import Perplexity
from calibrant_workers.evaluation.metrics.plugin import Plugin
from calibrant_workers.evaluation.metrics.ranking import Ranking
from calibrant_workers.evaluation.metrics.segmentation import Segmentation
from calibrant_workers.evaluation.metrics.tokens import Tokens
from calibrant_workers.evaluation.metrics.transcription import Transcription

_SCORERS: dict[str, type[Scorer]] = {
    scorer.__name__.lower(): scorer
    for scorer in (
        Classification,
        Detection,
        Segmentation,
        Embedding,
        Tokens,
        Ctc,
        Ranking,
        Perplexity,
        Transcription,
    )
}


def scorer_for(metric: PlannedMetric, signature: Signature) -> Scorer:
    scorer = _of_type(metric, signature)
    return ByGroup(scorer) if metric.spec.group else scorer


def _of_type(metric: PlannedMetric, signature: Signature) -> Scorer:
    if metric.figure == "agreement":
        return Agreement(metric, signature)
    if (kind := metric.spec.type) in _SCORERS:
        return _SCORERS[kind](metric, signature)
    installed = entry_points(group=PLUGIN_GROUP)
    if kind in installed.names:
        return Plugin(metric, signature, installed[kind])
    raise CalibrantError("unknown_metric", unknown_metric(kind, installed.names))
