"""What a job that sets no limit may lose."""

import numpy as np
import pytest

from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model
from tests.support.pipeline import calibrate

LABELS = np.arange(128) % 4


def unscaled(output="y"):
    """One feature is in thousands, and moves every class alike. So 8 bits hide the others, at a high dB."""
    x = normal(128, 32, scale=0.05) + np.eye(32, dtype="f")[LABELS]
    x[:, 31] = 3000 + 100 * normal(128, seed=1)
    w = np.eye(32, dtype="f")
    w[31] = 8 / 127
    graph = f"g (float[N,32] x) => (float[N,32] {output}) {{ {output} = MatMul(x, w) }}"
    return parse_model(graph, w=w), {"x": x}


def drops(manifest):
    limits = manifest.quality.limits
    return (
        limits.source,
        limits.min_sqnr_db,
        [(each.type, each.against, each.max_drop) for each in limits.drops],
    )


def test_a_fall_in_accuracy_fails_the_job_at_any_signal_to_noise(tmp_path):
    model, data = unscaled()
    manifest, _ = calibrate(tmp_path, model, data | {"label": LABELS})
    assert (manifest.state, manifest.error.code) == ("failed", "quality_gate")
    assert manifest.quality.sqnr_db > 35
    assert (manifest.quality.accuracy < 50, manifest.quality.outputs["y"].float_accuracy) == (True, 100)
    assert drops(manifest) == ("default", 10, [("accuracy", "labels", 1)])
    assert not lacks(manifest.error.message, "accuracy", "100.00%", "default limits")


def test_a_target_takes_fp16_then_and_any_limit_of_the_users_replaces_the_defaults(tmp_path):
    model, data = unscaled()
    data |= {"label": LABELS}
    manifest, _ = calibrate(tmp_path, model, data, targets=["rtx3080"])
    assert (manifest.state, manifest.engines[0].precision, manifest.quality.accuracy) == (
        "succeeded",
        "fp16",
        100,
    )
    manifest, _ = calibrate(tmp_path, model, data, quality={"min_sqnr_db": 10})
    assert (manifest.state, drops(manifest)) == ("succeeded", ("given", 10, []))


def test_without_labels_a_certain_task_is_held_to_the_float_models_answers(tmp_path):
    manifest, _ = calibrate(tmp_path, *unscaled("logits"))
    assert (manifest.state, drops(manifest)) == ("failed", ("default", 10, [("agreement", "float", 3)]))


def test_with_neither_the_limit_is_20_db(tmp_path):
    manifest, _ = calibrate(tmp_path, conv_model(), {"x": normal(8, 16, 8, 8)}, method="percentile:90")
    assert 10 < manifest.quality.sqnr_db < 20
    assert (manifest.state, drops(manifest)) == ("failed", ("default", 20, []))


def test_a_default_limit_drives_recovery(tmp_path):
    graph = """g (float[N,32] x) => (float[N,32] y) {
        a = MatMul(x, w)  b = MatMul(a, same)  c = MatMul(b, same)  d = MatMul(c, same)  y = Add(d, high) }"""
    w = np.eye(32, dtype="f")
    w[31] = 0
    model = parse_model(graph, w=w, same=np.eye(32, dtype="f"), high=np.float32(30))
    manifest, _ = calibrate(tmp_path, model, unscaled()[1] | {"label": LABELS})
    assert (manifest.state, manifest.quality.accuracy, manifest.quality.quantized_layers) == (
        "succeeded",
        100,
        3,
    )


def test_recovery_counts_a_recurrence_as_the_manifest_does(tmp_path):
    graph = """g (float[N,32] x) => (float[N,32] y, float[1,N,16] h) {
        a = MatMul(x, w)  b = MatMul(a, same)  c = MatMul(b, same)  y = MatMul(c, same)
        t = Unsqueeze(a, first)  all, h = LSTM<hidden_size=16>(t, W, R) }"""
    w = np.eye(32, dtype="f")
    w[31] = 0
    weights = {"W": normal(1, 64, 32, scale=0.1), "R": normal(1, 64, 16, scale=0.1), "first": np.int64([0])}
    model = parse_model(graph, w=w, same=np.eye(32, dtype="f"), **weights)
    # The four products are 57% of the work, and three of them 43%.
    results = [
        calibrate(tmp_path, model, unscaled()[1], quality={"min_sqnr_db": 20, "min_quantized_share": share})[
            0
        ]
        for share in (0.4, 0.5)
    ]
    assert [(each.state, round(each.quality.quantized_share, 2)) for each in results] == [
        ("succeeded", 0.43),
        ("failed", 0.57),
    ]


@pytest.mark.parametrize(("samples", "state"), [(16, "succeeded"), (512, "failed")])
def test_a_drop_has_to_be_beyond_chance(tmp_path, samples, state):
    """One answer in sixteen rests on a feature that 8 bits round away."""
    labels = np.arange(samples) % 4
    x = np.eye(32, dtype="f")[labels] * np.where(np.arange(samples) % 17 == 1, 0.001, 1)[:, None].astype("f")
    model = parse_model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=np.eye(32, dtype="f"))
    manifest, _ = calibrate(tmp_path, model, {"x": x, "label": labels})
    assert (manifest.state, 92 < manifest.quality.accuracy < 97) == (state, True)


def test_a_job_with_no_labels_is_not_told_that_they_do_not_fit(tmp_path):
    model = parse_model("g (float[N,4] x) => (float[A] y) { y = Reshape(x, flat) }", flat=np.int64([-1]))
    manifest, _ = calibrate(tmp_path, model, {"x": normal(8, 4)}, precision="fp32")
    assert "labels_unused" not in [each.code for each in manifest.warnings]
