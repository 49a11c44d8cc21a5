"""Several graphs in one job: a recogniser, an encoder-decoder for text, and graphs that only lie together."""

import numpy as np
import onnx
import pytest

from calibrant.errors import CalibrantError
from calibrant.spec import JobSpec
from calibrant.spec.data import LogMel
from calibrant.system.settings import Settings
from calibrant_workers.pipeline import choice
from calibrant_workers.pipeline.check import check
from calibrant_workers.pipeline.contenders import Contender
from calibrant_workers.pipeline.decoding import Decoding
from calibrant_workers.raw.spectrogram import log_mel
from tests.support import generative
from tests.support.generative import (
    BINS,
    CONTEXT,
    FRAMES,
    RATE,
    WORDS,
    encoder_decoder,
    write_clips,
    write_texts,
)
from tests.support.messages import lacks
from tests.support.models import conv_model, run_model, write_conv_shards, write_model
from tests.support.pipeline import refusal, run_job

PARTS = ["encoder_model", "decoder_model", "decoder_with_past_model"]


@pytest.fixture
def spec(tmp_path):
    clips = {"data": write_clips(tmp_path / "calib"), "eval_data": write_clips(tmp_path / "tune", seed=1)}
    return {"model": encoder_decoder(tmp_path / "tiny"), "method": "max", **clips}


def transcript(path):
    """Greedy, in English, and with no caches."""
    wave = generative.soundfile.read(path, dtype="f4")[0]
    features = log_mel(np.pad(wave, (0, RATE - len(wave))), RATE, LogMel(bins=BINS))
    [states] = run_model(generative.encoder(), input_features=np.float32([features]))
    tokens, decoder = [1, 3, 0], generative.decoder(past=False, cross=True)
    while len(tokens) < CONTEXT and tokens[-1] != 2:
        scores = run_model(decoder, input_ids=np.array([tokens]), encoder_hidden_states=states)[0][0, -1]
        scores[[0, 1, 3, 4, *[2] * (len(tokens) == 3)]] = -np.inf
        tokens.append(scores.argmax())
    return " ".join(WORDS[each] for each in tokens[3:])


def labelled(tmp_path, spec, **limit):
    lines = [f"{path.name}\t{transcript(path).upper()}!\n" for path in sorted(spec["eval_data"].iterdir())]
    (path := tmp_path / "tune.tsv").write_text("".join(lines))
    return {"metrics": [{"type": "transcription", "labels": path, "language": "en", **limit}]}


def results_in(manifest):
    return [file.path for file in manifest.files if file.path.endswith((".onnx", ".plan", ".npz"))]


def test_a_recogniser_gives_an_engine_for_each_part_under_one_gate(tmp_path, spec):
    quality = labelled(tmp_path, spec, max_drop=90)
    manifest, folder = run_job(tmp_path, **spec, targets=["rtx3080"], quality=quality, promote="production")
    assert manifest.state == "succeeded"
    assert [(each.part, each.path) for each in manifest.engines] == [
        (p, f"engines/sm86/{p}.plan") for p in PARTS
    ]
    assert "int8" in {each.precision for each in manifest.engines}
    for engine in manifest.engines:
        assert all((folder / engine.details[key]).is_file() for key in ("graph", "log"))
        assert "kernels" in engine.details
        assert manifest.quality_of(engine).precision == engine.precision
    [step] = manifest.engines[2].details["profiles"]
    longest = [step[f"past_key_values.0.{side}.key"]["max"][2] for side in ("decoder", "encoder")]
    assert longest == [CONTEXT - 1, FRAMES]
    [result] = manifest.quality.metrics
    assert (result.type, result.against, result.float_value) == ("transcription", "labels", 100)
    assert (manifest.quality.passed, manifest.quality.samples, manifest.quality.held_out) == (True, 12, True)
    assert not lacks((folder / "report.html").read_text(), "word accuracy", "parts/encoder_model/report.html")
    assert (tmp_path / "store/models/tiny/releases").is_dir()


def test_a_later_job_builds_every_part_and_keeps_them_together(tmp_path, spec):
    first, _ = run_job(tmp_path, **spec, targets=["rtx3080"], quality=labelled(tmp_path, spec, max_drop=90))
    later = {"model": f"job://{first.job}", "targets": ["l4"]}
    manifest, folder = run_job(tmp_path, **later, keep_engines=[first.engines[1].path])
    assert manifest.state == "succeeded"
    assert {each.path for each in manifest.engines} == {
        f"engines/{gpu}/{p}.plan" for gpu in ("sm86", "sm89") for p in PARTS
    }
    assert [manifest.file(each.path) for each in first.engines] == [
        first.file(each.path) for each in first.engines
    ]
    assert all(
        (folder / each.details[key]).is_file() for each in manifest.engines for key in ("graph", "log")
    )
    assert (manifest.quality, manifest.provenance["from_job"]) == (first.quality, first.job)
    assert {f"parts/{part}/reference.npz" for part in PARTS} < set(results_in(manifest))
    assert "several parts" in refusal(tmp_path, **later, quality=labelled(tmp_path, spec, max_drop=1)).message


def barely_quantized(monkeypatch, *parts):
    def share(contender):
        return 0.03 if contender.site.state.plan.part in parts else 0.9

    monkeypatch.setattr(Contender, "quantized_share", property(share))


def test_a_later_job_quantizes_no_part_that_was_gated_in_fp16(tmp_path, spec, monkeypatch):
    barely_quantized(monkeypatch, "encoder_model")
    quality = labelled(tmp_path, spec, max_drop=90)
    first, _ = run_job(tmp_path, **spec, targets=["rtx3080"], quality=quality)
    barely_quantized(monkeypatch)
    for gpu, precision in (("l4", None), ("a100", "int8")):  # Nor does a job that is built from that one.
        first, _ = run_job(tmp_path, model=f"job://{first.job}", targets=[gpu], precision=precision)
        assert [each.precision for each in first.engines] == ["fp16", "int8", "int8"]
        assert "gated together with it in fp16" in first.engines[0].details["reason"]


@pytest.mark.parametrize(("weak", "precisions"), [(PARTS[1:], ["int8", "fp16", "fp16"]), (PARTS, [])])
def test_int8_is_asked_of_one_part_at_least(tmp_path, spec, monkeypatch, weak, precisions):
    barely_quantized(monkeypatch, *weak)
    quality = labelled(tmp_path, spec, max_drop=90)
    manifest, _ = run_job(tmp_path, **spec, targets=["rtx3080"], precision="int8", quality=quality)
    assert [each.precision for each in manifest.engines if each.path] == precisions
    assert precisions or manifest.error.code == "not_quantized_in_engine"


@pytest.mark.parametrize("forms", [["merged"], ["split", "merged"]])
def test_a_merged_decoder_is_built_as_its_two_branches(tmp_path, spec, forms):
    spec["model"] = encoder_decoder(tmp_path / "other", forms=forms)
    manifest, _ = run_job(
        tmp_path, **spec, precision="fp32", targets=["l4"], quality=labelled(tmp_path, spec)
    )
    assert (manifest.state, [each.part for each in manifest.engines]) == ("succeeded", PARTS)
    assert manifest.quality.metrics[0].value == 100
    assert [(each.type, each.max_drop) for each in manifest.quality.limits.drops] == [("transcription", 1)]
    assert manifest.parts["decoder_model"].provenance["model"]["uri"].endswith("merged.onnx") == (
        not forms[1:]
    )


def test_an_encoder_decoder_for_text_is_held_to_its_float_models_words(tmp_path):
    model = encoder_decoder(tmp_path / "t5", of_text=True)
    manifest, _ = run_job(
        tmp_path, model=model, data=write_texts(tmp_path / "t.txt"), precision="fp16", targets=["l4"]
    )
    [limit] = manifest.quality.limits.drops
    assert (manifest.state, limit.type, limit.against, limit.max_drop) == (
        "succeeded",
        "transcription",
        "float",
        10,
    )
    masks = [
        profile[name]
        for each in manifest.engines
        for profile in each.details["profiles"]
        for name in profile
        if "mask" in name
    ]
    assert [(each["min"], each["max"]) for each in masks] == [([1, 1], [1, CONTEXT])] * 3


def garbling(monkeypatch, part):
    """A random model loses its words by chance, so here they are lost whenever that part is quantized."""

    def transcripts(self, models):
        return [
            "<b>ba</b>" if "int8" in models[PARTS.index(part)].name else each for each in self._of_float[1]
        ]

    monkeypatch.setattr(Decoding, "_transcripts", transcripts)


def test_a_part_that_spoils_the_transcripts_goes_to_fp16_alone(tmp_path, spec, monkeypatch):
    garbling(monkeypatch, "decoder_model")
    manifest, _ = run_job(tmp_path, **spec, targets=["rtx3080"])
    assert [each.precision for each in manifest.engines[:2]] == ["int8", "fp16"]
    assert [each.message.split(":")[0] for each in manifest.warnings if each.code == "part_kept_float"] == [
        PARTS[1]
    ]
    assert (manifest.state, manifest.quality.chosen_on_same_samples) == ("succeeded", True)
    assert not [path for path in results_in(manifest) if path.startswith("parts/decoder_model/model.int8")]


def test_parts_that_miss_their_gate_together_publish_only_why(tmp_path, spec, monkeypatch):
    garbling(monkeypatch, "encoder_model")
    manifest, folder = run_job(tmp_path, **spec, precision="int8")
    assert (manifest.state, manifest.error.code, results_in(manifest)) == ("failed", "quality_gate", [])
    assert not lacks(
        (folder / "report.html").read_text(), "Samples that changed most", "&lt;b&gt;ba", "tune/0"
    )


def test_a_transcript_that_runs_on_is_not_excused_as_chance(tmp_path, spec, monkeypatch):
    monkeypatch.setattr(Decoding, "_transcripts", lambda self, _: ["ba di " * 200, *self._of_float[1][1:]])
    manifest, _ = run_job(tmp_path, **spec, precision="fp16")
    assert (manifest.error.code, manifest.quality.metrics[0].drop_interval[0] < 10) == ("quality_gate", True)


def test_parts_that_decode_no_word_are_not_taken_for_gated_together(tmp_path, spec, monkeypatch):
    monkeypatch.setattr(Decoding, "_words", lambda *_: "")
    manifest, _ = run_job(tmp_path, **spec, precision="fp16")
    assert [each.code for each in manifest.warnings] == ["quality_unmeasured"]


def test_a_part_that_misses_its_own_gate_ends_the_job(tmp_path, spec):
    manifest, _ = run_job(tmp_path, **spec, targets=["l4"], quality={"min_sqnr_db": 90})
    assert (manifest.state, manifest.error.code, results_in(manifest)) == ("failed", "quality_gate", [])
    assert manifest.error.message.startswith("encoder_model: ")


@pytest.mark.parametrize(("targets", "state", "kept"), [(["l4"], "failed", 0), (["l4", "a10"], "partial", 3)])
def test_a_target_with_a_part_that_is_not_built_gets_no_engine(
    tmp_path, spec, monkeypatch, targets, state, kept
):
    def build(site, *arguments, usual=choice._engine):
        if (site.request.gpu, site.state.plan.part) == ("l4", "decoder_model"):
            raise CalibrantError("build_failed", "no kernel")
        return usual(site, *arguments)

    monkeypatch.setattr(choice, "_engine", build)
    manifest, _ = run_job(tmp_path, model=spec["model"], precision="fp16", targets=targets)
    assert (manifest.state, [each.gpu for each in manifest.engines if each.path]) == (state, ["a10"] * kept)
    assert len(results_in(manifest)) == 2 * kept
    assert "l4 (sm89, decoder_model): no kernel" in manifest.error.message


def test_graphs_that_only_lie_together_each_read_the_data(tmp_path):
    for seed, name in enumerate(("left", "right", "right_quantized")):
        write_model(conv_model(seed), tmp_path / f"pair/{name}.onnx")
    manifest, _ = run_job(
        tmp_path, model=tmp_path / "pair", data=write_conv_shards(tmp_path / "d"), method="max"
    )
    assert (list(manifest.parts), manifest.quality.passed) == (["left", "right"], True)
    assert manifest.quality.sqnr_db == min(each.quality.sqnr_db for each in manifest.parts.values())


def test_what_cannot_work_is_refused_in_planning(tmp_path, spec):
    quality = labelled(tmp_path, spec)
    (tmp_path / "tune.tsv").write_text("".join((tmp_path / "tune.tsv").read_text().splitlines(True)[:-1]))
    faults = {
        "label_mismatch": {"quality": quality},
        "invalid_spec": {"keep_float": ["x"]},
        "metric_mismatch": {
            "model": spec["model"] / "encoder_model.onnx",
            "preprocess": spec["model"] / "preprocessor_config.json",
            "quality": {"metrics": ["transcription"]},
        },
    }
    assert [refusal(tmp_path, **spec | each).code for each in faults.values()] == list(faults)


@pytest.mark.parametrize(
    ("missing", "advice"),
    [
        ("encoder_model.onnx", "or encoder_model and decoder_model"),
        ("preprocessor_config.json", "--preprocess"),
    ],
)
def test_a_folder_that_lacks_a_file_is_told_which(tmp_path, spec, missing, advice):
    (spec["model"] / missing).unlink()
    assert advice in refusal(tmp_path, **spec).message


def test_an_input_that_decoding_cannot_fill_is_named(tmp_path, spec):
    model = onnx.load(path := spec["model"] / "encoder_model.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = "frames_in"
    onnx.save(model, path)
    assert 'cannot fill "frames_in [' in refusal(tmp_path, **spec).message


def test_check_goes_through_every_part(tmp_path, spec):
    found = check(JobSpec(**{key: str(each) for key, each in spec.items()}), Settings(allow_local_paths=True))
    assert found.ok
    assert list(dict.fromkeys(each.node.split("/")[0] for each in found.quantized)) == PARTS


def test_a_folder_with_no_data_is_not_warned_of_options_that_nobody_gave(spec):
    assert check(JobSpec(model=str(spec["model"])), Settings(allow_local_paths=True)).warnings == []
