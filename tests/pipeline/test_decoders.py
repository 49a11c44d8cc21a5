"""A language model from its folder and a text file."""

import json

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

from calibrant.errors import CalibrantError
from calibrant.sources.model_folder import choose_graphs
from calibrant.sources.uploads import StoreUploader, upload_sources
from calibrant.spec import JobSpec
from calibrant.store.folder import FolderStore
from calibrant_workers.pipeline.samples import evaluation_samples
from tests.support.generative import (
    CONTEXT,
    WIDTH,
    WORDS,
    decoder,
    language_model,
    logits_of,
    merged,
    write_texts,
)
from tests.support.messages import lacks
from tests.support.models import conv_model, write_conv_shards, write_model
from tests.support.pipeline import InProcessJob, refusal, run_job


@pytest.fixture
def spec(tmp_path):
    texts = {
        "data": write_texts(tmp_path / "calib.txt"),
        "eval_data": write_texts(tmp_path / "tune.txt", seed=1),
    }
    return {"model": language_model(tmp_path / "tiny"), "method": "max", **texts}


def texts_in(path):
    return [[WORDS.index(word) for word in line.split()] for line in path.read_text().splitlines()]


def test_a_folder_with_one_graph_publishes_as_a_file_does_and_is_gated_on_perplexity(tmp_path, spec):
    manifest, folder = run_job(tmp_path, **spec, targets=["rtx3080"], precision="int8")
    [engine], [result] = manifest.engines, manifest.quality.metrics
    assert (manifest.state, manifest.name, engine.path) == ("succeeded", "tiny", "engines/sm86/model.plan")
    stored = json.loads((folder / "manifest.json").read_text())
    assert "parts" not in stored
    assert "part" not in stored["engines"][0]
    assert list(manifest.quality.outputs) == ["logits"]
    assert [(each.type, each.max_drop) for each in manifest.quality.limits.drops] == [("perplexity", 15)]

    texts = texts_in(spec["eval_data"])
    nats = [-log_softmax(logits_of(decoder(), ids), -1)[range(len(ids) - 1), ids[1:]] for ids in texts]
    details = result.details
    assert details["float_perplexity"] == pytest.approx(np.exp(np.concatenate(nats).mean()), rel=1e-4)
    assert result.value == pytest.approx(100 * details["float_perplexity"] / details["perplexity"], abs=0.01)
    assert 0 < details["kl_divergence"] < 0.05

    ends = [
        {name.split(".")[0]: (each["min"][1:], each["max"][1:]) for name, each in profile.items()}
        for profile in engine.details["profiles"]
    ]
    assert [(each["input_ids"], each["attention_mask"], each["past_key_values"]) for each in ends] == [
        (([1], [CONTEXT]), ([1], [2 * CONTEXT - 1]), ([1, 0, WIDTH], [1, CONTEXT - 1, WIDTH]))
    ]
    assert not lacks(
        (folder / "report.html").read_text(), "<th>Prompt<", "<th>Float<", "<th>INT8<", "tune.txt</code>"
    )

    again, _ = run_job(tmp_path, model=f"job://{manifest.job}", targets=["l4"], precision="int8")
    assert again.engines[0].details["profiles"] == engine.details["profiles"]


def test_a_steps_caches_are_those_of_its_prompt_and_of_the_steps_before_it(tmp_path, spec):
    job = InProcessJob(tmp_path, **spec)
    batches = list(evaluation_samples(job.task(), job.run(until="gate")))
    steps = [each for each in batches if each.inputs["past_key_values.0.key"].size]
    assert (len(batches), len(steps)) == (24 + 16, 16)
    for step in steps:
        _, line, _, _, length, *_ = step.names[0].split()
        text = texts_in(spec["eval_data"])[int(line) - 1]
        ids = text[: len(text) // 2 + 1]
        while len(ids) < int(length):
            ids.append(logits_of(decoder(), ids)[-1].argmax())
        np.testing.assert_allclose(step.outputs["logits"][0, 0], logits_of(decoder(), ids)[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("opening", "steps", "longest"), [([], {}, CONTEXT), ([1], {}, CONTEXT), ([], {"max_length": 11}, 11)]
)
def test_a_long_line_is_used_whole_in_windows(tmp_path, spec, opening, steps, longest):
    ids = [each for line in texts_in(spec["eval_data"]) for each in line][:265]
    spec["eval_data"].write_text(" ".join(WORDS[each] for each in ids) + "\nba bi\n")
    if opening:
        texts = [{"Sequence": {"id": each, "type_id": 0}} for each in "AB"]
        pair = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, *texts]
        template = {"type": "TemplateProcessing", "single": pair[:2], "pair": pair}
        template["special_tokens"] = {"<s>": {"id": "<s>", "ids": opening, "tokens": ["<s>"]}}
        path = spec["model"] / "tokenizer.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": template}))
    job = InProcessJob(tmp_path, **spec, preprocess=steps or None, precision="fp32")
    fed = {
        batch.names[0].split(" of " + tmp_path.name)[0]: batch.inputs["input_ids"][0].tolist()
        for batch in evaluation_samples(job.task(), job.run(until="gate"))
        if not batch.inputs["past_key_values.0.key"].size
    }
    size = longest - len(opening)
    windows = [opening + ids[start : start + size] for start in range(0, len(ids), size)]
    assert sorted(fed.values()) == sorted([*windows, [*opening, 5, 6]])
    assert [fed["line 1"], fed["window 2 of line 1"]] == windows[:2]
    assert job.finish()[0].state == "succeeded"


def test_a_line_may_be_longer_than_is_tokenized_at_once_and_its_windows_count(tmp_path, spec, monkeypatch):
    monkeypatch.setattr("calibrant_workers.raw.text._MOST_CHARACTERS", 3 * 2 * CONTEXT)
    spec["data"].write_text("ba " * 30 * CONTEXT)
    assert run_job(tmp_path, **spec)[0].provenance["calibration"]["samples"] == 30 + 16
    monkeypatch.setattr("calibrant_workers.raw.samples.MAX_SAMPLES", 29)
    assert refusal(tmp_path, **spec).code == "shard_too_large"


def test_the_profiles_need_no_data_and_keep_to_a_stated_limit(tmp_path, spec):
    options = {"model": spec["model"], "precision": "fp16", "batch_size": 3}
    [both] = run_job(tmp_path, **options, context_length=10)[0].provenance["profiles"]
    assert (both["past_key_values.0.key"]["max"], both["input_ids"]["max"]) == ([3, 1, 9, WIDTH], [3, 10])
    assert refusal(tmp_path, **options, context_length=CONTEXT + 1).code == "invalid_profile"


def test_a_graph_that_cannot_go_past_its_context_has_a_profile_each_for_steps_and_prompts(tmp_path):
    model = decoder()
    [node] = [each for each in model.graph.node if each.output == ["every"]]
    node.op_type, node.input[:] = "Slice", ["numbers", "start", "stop"]
    length = onnx.helper.make_node("Shape", ["attention_mask"], ["stop"], start=1)
    model.graph.node.insert(0, length)
    constants = {"numbers": np.arange(CONTEXT), "start": np.array([0])}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(each, name) for name, each in constants.items()
    )
    manifest, _ = run_job(tmp_path, model=language_model(tmp_path / "lm", model=model), precision="fp16")
    ends = [
        (each["input_ids"]["max"], each["attention_mask"]["max"]) for each in manifest.provenance["profiles"]
    ]
    assert ends == [([1, 1], [1, CONTEXT]), ([1, CONTEXT], [1, CONTEXT])]


def test_a_limit_on_perplexity_is_kept(tmp_path, spec):
    manifest, _ = run_job(
        tmp_path, **spec, quality={"metrics": [{"type": "perplexity", "min": 100}], "min_sqnr_db": 90}
    )
    assert (manifest.error.code, len(manifest.quality.metrics)) == ("quality_gate", 1)


@pytest.mark.parametrize("form", ["no caches", "split", "merged"])
def test_other_forms_of_a_decoder_give_the_same_perplexity(tmp_path, spec, form):
    prompt, step = decoder(past=False), decoder()
    graphs = {
        "no caches": {"model": prompt},
        "split": {"decoder_model": prompt, "decoder_with_past_model": step},
        "merged": {"decoder_model_merged_fp32": merged(prompt, step)},
    }
    folders = spec["model"], language_model(tmp_path / "other", **graphs[form])
    usual, other = (run_job(tmp_path, **spec | {"model": each, "precision": "fp16"})[0] for each in folders)
    assert other.state == "succeeded"
    perplexities = [each.quality.metrics[0].details["float_perplexity"] for each in (usual, other)]
    assert perplexities[0] == pytest.approx(perplexities[1])


def test_an_uploaded_folder_has_what_the_job_reads_and_no_more(tmp_path, spec):
    onnx.save(decoder(), spec["model"] / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name in ("model.safetensors", "model_fp16.onnx"):
        (spec["model"] / name).write_text(name)
    store = FolderStore(tmp_path / "store")
    sent = upload_sources(JobSpec(**{key: str(each) for key, each in spec.items()}), StoreUploader(store))
    listing = json.loads(store.read(sent.model.removeprefix("store://").removesuffix("/tiny/")))
    assert sorted(listing["files"]) == ["config.json", "model.onnx", "model.onnx_data", "tokenizer.json"]
    manifest, _ = run_job(tmp_path, **sent.model_dump(exclude_unset=True))
    assert (manifest.name, manifest.quality.metrics[0].type) == ("tiny", "perplexity")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("model model_fp16 model_q4f16", {"model": "model"}),
        ("model_bnb4 model_fp16 model_quantized", {"model": "model_fp16"}),
        ("det_fp16 rec rec_int8", {"det": "det_fp16", "rec": "rec"}),
        ("a_fp16_in a_fp16_out", {"a_fp16_in": "a_fp16_in", "a_fp16_out": "a_fp16_out"}),
    ],
)
def test_of_a_graphs_copies_the_one_that_has_lost_least_is_taken(files, chosen):
    graphs = choose_graphs([f"onnx/{each}.onnx" for each in files.split()], "lm", bytes)
    assert graphs == {part: f"onnx/{stem}.onnx" for part, stem in chosen.items()}


def test_a_graph_that_decoding_would_leave_out_is_refused():
    files = ["decoder_model_merged.onnx", "decoder_model_merged_q4.onnx", "model.onnx"]
    assert [*choose_graphs(files, "lm", bytes)] == ["decoder_model", "decoder_with_past_model"]
    with pytest.raises(CalibrantError, match=r"vision_encoder\.onnx") as raised:
        choose_graphs([*files, "vision_encoder.onnx"], "lm", bytes)
    assert raised.value.code == "invalid_source"


def test_a_folders_processor_is_left_alone_for_arrays(tmp_path):
    write_model(conv_model(), tmp_path / "conv/onnx/model.onnx")
    (tmp_path / "conv/preprocessor_config.json").write_text('{"image_processor_type": "Unheard"}')
    manifest, _ = run_job(
        tmp_path, model=tmp_path / "conv", data=write_conv_shards(tmp_path / "d"), method="max"
    )
    assert (manifest.state, manifest.provenance["preprocess"]) == ("succeeded", None)


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("tokenizer.json", None, "invalid_preprocess"),
        ("config.json", "{", "invalid_model"),
        ("model.onnx", None, "not_found"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, spec, name, content, code):
    path = spec["model"] / name
    path.write_text(content) if content else path.unlink()
    assert refusal(tmp_path, **spec).code == code


@pytest.mark.parametrize(
    ("where", "kind", "command"),
    [
        ("/my models/lm/", "LlamaForCausalLM", "'/my models/lm' --task text-generation-with-past lm-onnx"),
        (
            "hf://a/w@v1",
            "WhisperForConditionalGeneration",
            "a/w --task automatic-speech-recognition-with-past w-onnx",
        ),
        ("s3://b/t5/", "T5ForConditionalGeneration", "t5 --task text2text-generation-with-past t5-onnx"),
    ],
)
def test_a_checkpoint_gets_the_command_that_exports_it(where, kind, command):
    with pytest.raises(CalibrantError) as raised:
        choose_graphs(
            ["config.json", "model.safetensors"], where, lambda _: json.dumps({"architectures": [kind]})
        )
    assert raised.value.code == "not_exported"
    assert f"optimum-cli export onnx --model {command}" in raised.value.message
