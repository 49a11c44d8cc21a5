import numpy as np
import pytest
from scipy.special import log_softmax

from calibrant.spec.metrics import Metric
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Signature
from calibrant_workers.evaluation.metrics.choosing import scorer_for
from tests.support.models import normal
from tests.support.scoring import measured


def test_perplexity_and_divergence_go_by_the_tokens_that_the_mask_keeps():
    before = normal(2, 5, 7, scale=2)
    after = before + normal(2, 5, 7, seed=1, scale=0.5) + 100  # A shift of all logits changes nothing.
    ids, mask = np.arange(10).reshape(2, 5) % 7, np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    result = measured("perplexity", before, after, inputs={"input_ids": ids, "attention_mask": mask})
    wanted, got = log_softmax(before, -1), log_softmax(after, -1)
    rows, places = np.array([(0, 0), (0, 1), (1, 1), (1, 2), (1, 3)]).T
    of_float, own = (np.exp(-each[rows, places, ids[rows, places + 1]].mean()) for each in (wanted, got))
    divergence = (np.exp(wanted) * (wanted - got)).sum(-1)[mask > 0].mean()
    assert result.value == pytest.approx(100 * of_float / own, abs=0.01)
    details = {"perplexity": own, "float_perplexity": of_float, "kl_divergence": divergence}
    assert result.details == pytest.approx(details, rel=1e-3)


def test_logits_that_are_not_finite_have_the_worst_perplexity():
    logits, inputs = normal(1, 4, 7), {"input_ids": np.array([[1, 2, 3, 4]])}
    assert measured("perplexity", logits, logits * np.nan, inputs=inputs).value == 0


@pytest.mark.parametrize(
    ("language", "label", "heard", "value"),
    [
        (
            "en",
            "Mr. Smith won't pay twenty dollars for the colour.",
            " mister smith will not pay $20 for the color",
            100,
        ),
        ("en", "one small step for man", "1 smell step for a man", 60),
        ("de", "Grüße, Welt!", "grüße welt", 100),
        ("de", "ja", "nein nein nein", -200),
    ],
)
def test_words_are_counted_after_whispers_normaliser(language, label, heard, value):
    metric = PlannedMetric(spec=Metric(type="transcription", language=language), output="text")
    scorer = scorer_for(metric, Signature([], []))
    assert scorer.value(scorer.count(heard, label)) == value
