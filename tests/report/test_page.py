from types import SimpleNamespace

import numpy as np
import pytest

from calibrant_workers.quantization.grids import INT8
from calibrant_workers.report.charts import chart
from calibrant_workers.report.page import _layers
from calibrant_workers.report.search_record import SearchRecord
from calibrant_workers.stats.histogram import TensorStats
from tests.support.browser import overflow
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, sqnr_db
from tests.support.pipeline import calibrate, run_job
from tests.support.quantizing import attention_model, sentences, write_shards

MARKUP = '</code><img src=x onerror="document.title=1"> & {{ 7*7 }}'


def opened(browser, out):
    page = browser.new_page()
    page.goto((out / "report.html").as_uri())
    return page


def test_the_report_tells_the_whole_story_and_names_stay_text(tmp_path, browser):
    model = attention_model()
    for node in model.graph.node:
        node.input[:] = [MARKUP if name == "context" else name for name in node.input]
        node.output[:] = [MARKUP if name == "context" else name for name in node.output]
    data = write_shards(tmp_path / "calib", sentences, 6)
    (data / "<b>cut.npz").write_bytes((data / "000.npz").read_bytes()[:500])
    manifest, out = run_job(
        tmp_path, model=model, data=data, observe="all", keep_float=["up"], targets=["t4", "v100"]
    )

    with opened(browser, out) as page:
        assert page.locator("h2").all_inner_texts() == [
            "Samples that changed most",
            "Candidates tried",
            "Tensors",
            "Layers by sensitivity",
            "What stayed float",
            "Non-finite values",
            "Samples and shards left out",
            "Engines",
        ]
        assert f"{manifest.quality.sqnr_db:.1f} dB" in page.locator("header").inner_text()
        assert page.locator("tr.chosen td").first.inner_text() == manifest.quality.method
        assert MARKUP in page.locator("figcaption").all_text_contents()
        assert page.locator("img, script, link, td b").count() == 0
        text = page.locator("body").inner_text()
        page.set_viewport_size({"width": 336, "height": 800})
        layers = page.locator("h2:text('Layers by sensitivity') ~ table").first
        assert layers.locator("td").first.bounding_box()["width"] > 280
        assert overflow(page) == 0
    for told in (
        "<b>cut.npz",
        'keep_float pattern "up"',
        "masked_scores",
        "not executed",
        manifest.engines[1].error.message,
    ):
        assert told in text


def test_a_thousand_tensors_make_a_small_page(tmp_path, browser):
    chain = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(1000))
    model = parse_model(
        f"g (float[N,32] t0) => (float[N,32] y) {{ {chain} y = MatMul(t1000, w) }}", w=normal(32, 32)
    )
    data = write_shards(tmp_path / "calib", lambda seed: {"t0": normal(8, 32, seed=seed)}, 1)
    _, out = run_job(tmp_path, model=model, data=data, method="max", observe="all")
    assert (out / "report.html").stat().st_size < 2**20
    with opened(browser, out) as page:
        assert page.locator("figure svg").count() == 1002


def test_a_chart_agrees_with_the_raw_values():
    values = normal(200_000)
    drawn = chart(TensorStats.of(values), 2.0, INT8)
    assert drawn.clipped_share == pytest.approx(np.mean(np.abs(values) > 2), rel=0.01)
    assert drawn.sqnr_db == pytest.approx(sqnr_db(values, INT8.snap(values * 63.5) / 63.5), abs=0.1)
    assert drawn.clip_position == pytest.approx(64 * 2 / np.abs(values).max(), abs=0.01)


def test_a_missed_metric_leads_and_the_lines_that_changed_are_shown_as_text(tmp_path, browser):
    graph = "g (float[N,4,32] x) => (float[N,4,32] y) { y = MatMul(x, w) }"
    model, x = (
        parse_model(graph, w=np.eye(32, dtype="f")),
        np.eye(32, dtype="f")[np.tile([1, 2, 3, 4], (8, 1))],
    )
    x[5, 1, 6] = 1.001  # INT8 cannot tell it from the 1 beside it.
    (tmp_path / "charset.txt").write_text("\n".join(f"<ib>_u{'x' * 25}"))
    metric = {"type": "ctc", "charset": tmp_path / "charset.txt", "min": 100}
    manifest, out = calibrate(tmp_path, model, {"x": x}, quality={"metrics": metric})
    assert (manifest.error.code, manifest.quality.metrics[0].value) == ("quality_gate", 96.875)
    with opened(browser, out) as page:
        header, body = (page.locator(part).inner_text() for part in ("header", "body"))
    assert header.index("96.88%") < header.index(" dB")
    assert not lacks(body, "sample 5 of", "<ub>", "<ib>")


def test_a_layer_at_0_db_is_the_most_sensitive():
    scores = {"good": 40.0, "unknown": None, "ruined": 0.0}
    tensors = {name: SimpleNamespace(chart=SimpleNamespace(sqnr_db=db)) for name, db in scores.items()}
    layers = _layers(SearchRecord(layers={name: name for name in scores}), tensors)
    assert [layer.name for layer in layers] == ["ruined", "good", "unknown"]


def test_the_limit_that_was_missed_is_the_one_named(tmp_path, browser):
    x = np.tile(np.float32([1, 1.001] + [0] * 30), (8, 1))  # INT8 cannot tell the first two apart.
    model = parse_model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=np.eye(32, dtype="f"))
    _, out = calibrate(tmp_path, model, {"x": x}, quality={"min_agreement": 99})
    with opened(browser, out) as page:
        (missed,) = page.locator("p:has(b.failed)").all_inner_texts()
    assert ("agree" in missed, "dB" in missed) == (True, False)
