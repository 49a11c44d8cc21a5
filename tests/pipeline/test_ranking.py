"""NDCG@10 on groups that stay whole."""

from collections import Counter, defaultdict
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest
from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.spec.quality import Quality
from calibrant_workers.evaluation.metrics import choosing
from calibrant_workers.pipeline.samples import evaluation_samples
from tests.raw.test_jobs import WORDS, text_model, tokenizer, write_table  # noqa: F401
from tests.support.messages import lacks
from tests.support.models import normal, parse_model
from tests.support.pipeline import InProcessJob, calibrate, refusal, run_job, write_shards

RANKING = {"type": "ranking", "group": "query"}


def passing(width):
    return parse_model(f"g (float[N,{width}] x) => (float[N,{width}] y) {{ y = Identity(x) }}")


def measured(tmp_path, *shards, **metric):
    quality = {"metrics": [RANKING | metric]}
    model = passing(shards[0]["x"].shape[1])
    return calibrate(tmp_path, model, *shards, precision="fp32", quality=quality)[0].quality.metrics[0]


def reranked(queries=40, rows=12, shards=3):
    """With each query's rows all over the shards."""
    x, order = normal(queries * rows, 32), np.random.default_rng(1).permutation(queries * rows)
    model = parse_model(
        "g (float[N,32] x) => (float[N,1] y) { h = MatMul(x, w)  y = MatMul(h, v) }",
        w=np.eye(32, dtype="f"),
        v=np.ones((32, 1), "f"),
    )
    arrays = {"x": x, "query": order // rows, "label": (x[:, :16].sum(1) > 2) * 1}
    return model, [{key: each[start::shards] for key, each in arrays.items()} for start in range(shards)]


# What sklearn.metrics.ndcg_score gives with k=10.
@pytest.mark.parametrize(
    ("scores", "gains", "expected"),
    [
        ([0.1, 0.2, 0.3, 4, 70], [10, 0, 0, 1, 5], 69.5694),
        ([1, 0, 0, 0, 1], [10, 0, 0, 1, 5], 92.7973),
        (range(14), [3, 0, 1, 0, 2, 0, 0, 1, 0, 0, 0, 2, 0, 1], 45.2400),
    ],
)
@pytest.mark.parametrize("width", [1, 2])
def test_the_value_is_scikit_learns(tmp_path, scores, gains, expected, width):
    x = np.float32(scores)[:, None] * np.float32([[1], [-0.5, 0.5]][width - 1]) + 3
    shard = {"x": x, "label": gains, "query": ["a"] * len(gains)}
    hopeless = {"x": x[:3], "label": [0, 0, 0], "query": ["b"] * 3}
    alone = {"x": x[:2] + 1, "label": [1, -1], "query": ["c"] * 2}
    assert measured(tmp_path, shard, hopeless, alone).float_value == pytest.approx(expected / 2, abs=1e-3)


@pytest.mark.parametrize("labels", [["False", "TRUE"], ["0,0", "0,5"]])
def test_relevance_is_read_as_a_tables_other_numbers_are(tmp_path, labels):
    result = measured(tmp_path, {"x": np.float32([[2], [1]]), "query": [0, 0], "label": labels})
    assert result.float_value == pytest.approx(100 / np.log2(3), abs=1e-3)


@pytest.mark.parametrize("labels", [[1, 1, 1], [1, -1, 1]])
def test_labels_that_every_order_meets_gate_nothing(tmp_path, labels):
    shard = {"x": normal(24, 1), "query": np.arange(24) // 3, "label": labels * 8}
    manifest, _ = calibrate(tmp_path, passing(1), shard, precision="fp32", quality={"metrics": [RANKING]})
    assert (manifest.quality.metrics, manifest.quality.limits.min_sqnr_db) == ([], 20)
    with pytest.raises(CalibrantError, match="differ in relevance"):
        measured(tmp_path, shard, max_drop=1)


def test_of_vectors_the_first_is_the_query(tmp_path):
    x = np.float32([[1, 0, 0], [9, 9, 0], [2, 0.1, 0], [0, 0, 1]])
    result = measured(tmp_path, {"x": x, "query": [7] * 4, "label": [-1, 1, 0, 0]})
    assert result.float_value == pytest.approx(100 / np.log2(3), abs=1e-3)


def test_scores_of_several_grades_are_not_taken_for_vectors(tmp_path):
    model = parse_model("g (float[N,3] x) => (float[N,3] logits) { logits = Identity(x) }")
    data = write_shards(tmp_path / "d", {"x": normal(4, 3), "query": [0] * 4})
    error = refusal(tmp_path, model=model, data=data, precision="fp32", quality={"metrics": [RANKING]})
    assert (error.code, "two scores" in error.message) == ("metric_mismatch", True)


def test_without_labels_the_float_models_order_is_the_truth(tmp_path):
    tied = measured(tmp_path, {"x": np.float32([[1], [1], [0], [2]]), "query": [0] * 4})
    assert (tied.against, tied.value) == ("float", 100)
    model, shards = reranked()
    unlabelled = [{"x": each["x"], "query": each["query"]} for each in shards]
    manifest, _ = calibrate(tmp_path, model, *unlabelled, quality={"metrics": [RANKING]})
    assert 99 < manifest.quality.metrics[0].value < 100
    assert [(each.type, each.against) for each in manifest.quality.limits.drops] == [("ranking", "float")]


def test_groups_stay_whole_in_the_draw_and_in_its_halves(tmp_path):
    model, shards = reranked()
    quality = {"metrics": [RANKING | {"max_drop": 2}], "samples": 100}
    job = InProcessJob(tmp_path, model=model, data=write_shards(tmp_path / "d", *shards), quality=quality)
    stored = evaluation_samples(job.task(), job.run(until="gate"))
    sides = defaultdict(Counter)
    for batch, chooses in zip(stored, stored.chooses, strict=True):
        sides[chooses].update(each.group for each in batch.members)
    assert [sorted(sides[side].values()) for side in (True, False)] == [[12] * 5, [12] * 4]
    assert not sides[True].keys() & sides[False].keys()


def test_by_default_large_groups_make_a_larger_draw(tmp_path):
    model, shards = reranked(queries=20, rows=100)
    manifest, _ = calibrate(tmp_path, model, *shards, precision="fp32", quality={"metrics": [RANKING]})
    assert manifest.quality.samples == 2000


def test_the_interval_is_the_jackknife_over_queries(tmp_path):
    firsts = np.array([1, 1, 0, 1, 0, 1, 1, 1])
    shard = {
        "x": np.float32([[1], [0]] * 8),
        "query": np.arange(16) // 2,
        "label": np.c_[firsts, 1 - firsts].ravel(),
    }
    values = np.where(firsts, 100, 100 / np.log2(3))
    error = 2.36 * values.std(ddof=1) / np.sqrt(8)
    assert measured(tmp_path, shard).interval[0] == pytest.approx(values.mean() - error, abs=0.01)


def test_a_drop_fails_the_job(tmp_path):
    model, shards = reranked()
    quality = {"metrics": [RANKING | {"against": "float", "max_drop": 0}], "min_quantized_share": 0.99}
    manifest, _ = calibrate(tmp_path, model, *shards, quality=quality)
    assert (manifest.error.code, "NDCG@10" in manifest.error.message) == ("quality_gate", True)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_an_embedding_model_takes_a_table_of_pairs_as_texts_apart(tmp_path, tokenizer, batch_size):  # noqa: F811
    rows = [(query, text, int(text == query)) for text in WORDS[2:] for query in WORDS[2:]]
    table = write_table(
        tmp_path / "pairs.tsv", [("Query", "passage", "grade" if batch_size is None else "label"), *rows]
    )
    spec = {"data": table, "preprocess": {"tokenizer": tokenizer, "column": ["query", "passage"]}}
    quality = {"metrics": [RANKING | {"label_key": None if batch_size else "grade", "max_drop": 1}]}
    spec["batch_size"] = batch_size
    manifest, _ = run_job(tmp_path, model=text_model(), method="max", quality=quality, **spec)
    result = manifest.quality.metrics[0]
    assert (result.against, result.float_value, manifest.quality.samples) == ("labels", 100, 20)


def test_a_row_with_no_group_or_a_bad_label_is_named(tmp_path):
    def fault(*rows):
        table = write_table(tmp_path / "rows.tsv", [("x", "query", "label"), *rows])
        with pytest.raises(CalibrantError) as raised:
            run_job(tmp_path, model=passing(1), data=table, precision="fp32", quality={"metrics": [RANKING]})
        return raised.value.message

    assert not lacks(fault((1, "a", 1), (2, "", 0)), "line 3 of ", "rows.tsv is", '"query"')
    assert not lacks(fault((1, "a", 1), (2, "a", "high")), "line 3 of ", "rows.tsv does", "high")
    data = write_shards(tmp_path / "d", {"x": normal(4, 1)})
    error = refusal(tmp_path, model=passing(1), data=data, precision="fp32", quality={"metrics": [RANKING]})
    assert (error.code, '"query"' in error.message) == ("label_mismatch", True)


@pytest.mark.parametrize("metrics", [["ranking"], [RANKING, {"type": "own", "group": "other"}]])
def test_a_spec_has_one_group(metrics):
    with pytest.raises(ValidationError, match="group"):
        Quality.model_validate({"metrics": metrics})


class BestFirst:
    def count(self, outputs, truths):
        return truths[outputs.argmax()] == truths.max(), 1

    def value(self, counts):
        return 100 * counts[0] / counts[1]


def test_a_plug_in_gets_whole_groups(tmp_path, monkeypatch):
    entry = EntryPoint("best", f"{__name__}:BestFirst", "calibrant.metrics")
    monkeypatch.setattr(choosing, "entry_points", lambda group: EntryPoints([entry]))
    one = {"x": np.float32([[1], [5]]), "query": [0, 1], "label": [0, 0]}
    other = {"x": np.float32([[2], [3]]), "query": [0, 1], "label": [1, 1]}
    assert measured(tmp_path, one, other, type="best").float_value == 50
