"""Text, sound and pictures give what the same samples give as arrays."""

import base64
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from PIL import Image

from calibrant.sources.uploads import StoreUploader, upload_sources
from calibrant.spec import JobSpec
from calibrant.spec.files import read_spec_file
from calibrant.store import open_store
from calibrant.store.folder import FolderStore
from calibrant.store.published import read_manifest
from calibrant.system.settings import Settings
from calibrant_workers.pipeline import shard_records
from calibrant_workers.pipeline.samples import evaluation_samples
from calibrant_workers.raw import samples
from tests.support.models import normal, parse_model, run_model, write_model
from tests.support.pipeline import InProcessJob, calibrate, read_ranges, refusal, run_job, write_shards

WORDS = ["[UNK]", "[PAD]", "good", "bad", "film", "very"]
TEXTS = [" ".join(WORDS[2 + (row * place) % 4] for place in range(1 + row % 7)) for row in range(150)]
CLASSES = normal(16, 16, seed=3)


def text_model(length="T"):
    graph = f"""g (int64[N,{length}] input_ids, int32[N,{length}] attention_mask) => (float[N,16] y) {{
        e = Gather(table, input_ids)  m = Cast<to=1>(attention_mask)  u = Unsqueeze(m, last)  k = Mul(e, u)
        a = MatMul(k, w)  y = ReduceMean<axes=[1], keepdims=0>(a) }}"""
    return parse_model(graph, table=normal(len(WORDS), 16), last=np.int64([2]), w=CLASSES)


@pytest.fixture
def tokenizer(tmp_path):
    model = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    content = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(content))
    return path


def encoded(texts, length):
    ids = np.array([([WORDS.index(word) for word in text.split()] + [1] * length)[:length] for text in texts])
    return {"input_ids": ids, "attention_mask": np.int32(ids != 1)}


def write_table(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def assert_same_statistics(raw, arrays):
    assert read_ranges(raw[1]) == read_ranges(arrays[1])
    assert raw[0].provenance["calibration"]["samples"] == arrays[0].provenance["calibration"]["samples"]


@pytest.mark.parametrize(("length", "steps"), [("T", {"max_length": 5}), (5, {})])
def test_a_table_is_split_into_shards_and_equals_its_arrays(tmp_path, tokenizer, length, steps):
    labels = run_model(
        text_model(), **{k: v.astype("i4" if "mask" in k else "i8") for k, v in encoded(TEXTS, 5).items()}
    )[0].argmax(1)
    table = write_table(
        tmp_path / "t.tsv", [("sentence", "label"), *zip(TEXTS, labels, strict=True), ("", 1)]
    )
    spec = {"model": text_model(length), "data": table, "preprocess": {"tokenizer": tokenizer, **steps}}
    raw = run_job(tmp_path, method="max", **spec)
    arrays = calibrate(tmp_path, text_model(length), encoded(TEXTS, 5) | {"label": labels})
    assert_same_statistics(raw, arrays)
    assert raw[0].quality.accuracy == arrays[0].quality.accuracy is not None
    assert [each.code for each in raw[0].warnings if "t.tsv line 152" in each.message] == ["sample_left_out"]
    again = run_job(tmp_path, method="max", **spec)[0].provenance["calibration"]
    assert (again["shards"], again["reused_shards"]) == (3, 3)


def test_samples_drawn_from_texts_of_many_lengths_are_not_filled_up_to_a_batch(tmp_path, tokenizer):
    table = write_table(tmp_path / "t.txt", [("good " * (1 + row // 8),) for row in range(64)])
    spec = {
        "data": table,
        "method": "max",
        "preprocess": {"tokenizer": tokenizer},
        "quality": {"samples": 32},
    }
    job = InProcessJob(tmp_path, model=text_model(), **spec)
    batches = list(evaluation_samples(job.task(), job.run(until="gate")))
    assert sum(len(each.inputs["input_ids"]) for each in batches) == 32


def test_pairs_are_joined_and_a_spec_file_finds_and_uploads_what_lies_beside_it(tmp_path, tokenizer):
    write_table(tmp_path / "texts/pairs.tsv", [("a", "b"), *((text, "film") for text in TEXTS[:8])])
    write_model(text_model(), tmp_path / "m.onnx")
    fields = (
        "model: m.onnx\ndata: texts\nmethod: max\npreprocess: {tokenizer: tokenizer.json, column: [a, b]}"
    )
    (tmp_path / "job.yaml").write_text(fields)
    spec = JobSpec(**read_spec_file(tmp_path / "job.yaml"))
    sent = upload_sources(spec, StoreUploader(FolderStore(tmp_path / "store")))
    assert not sent.local_paths
    arrays = calibrate(tmp_path, text_model(), encoded([f"{text} film" for text in TEXTS[:8]], 8))
    assert_same_statistics(run_job(tmp_path, **sent.model_dump(mode="json", exclude_defaults=True)), arrays)


@pytest.mark.parametrize(
    ("rows", "steps", "code", "fact"),
    [
        (TEXTS, None, "no_data", "preprocess.tokenizer"),
        (TEXTS, {"tokenizer": "t.tsv"}, "invalid_preprocess", "t.tsv"),
        (TEXTS, {"column": "review"}, "data_mismatch", '"review"'),
        (TEXTS * 2, {}, "shard_too_large", "200"),
        ([], {}, "no_data", "t.tsv"),
    ],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, tokenizer, monkeypatch, rows, steps, code, fact):
    monkeypatch.setattr(samples, "MAX_SAMPLES", 200)
    monkeypatch.chdir(tmp_path)
    table = write_table(tmp_path / "t.tsv", [(each,) for each in ("text", *rows)])
    steps = None if steps is None else {"tokenizer": tokenizer} | steps
    error = refusal(tmp_path, model=text_model(), data=table, preprocess=steps)
    assert (error.code, fact in error.message) == (code, True)


def sound_model():
    graph = """g (float[N,T] x) => (float[N,16] y) {
        u = Unsqueeze(x, channel)  c = Conv(u, w)  y = ReduceMax<axes=[2], keepdims=0>(c) }"""
    return parse_model(graph, channel=np.int64([1]), w=normal(16, 1, 9))


def tone(number, rate):
    times = np.arange(rate // 10) / rate
    return np.sin(2 * np.pi * (200 + 50 * number) * times) * np.hanning(len(times)) / 2


def clip(wave, rate, kind="WAV"):
    soundfile.write(
        content := io.BytesIO(), wave, rate, format=kind, subtype="FLOAT" if kind == "WAV" else None
    )
    return content.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_parquet(path, column, contents, labels):
    cells = [{"bytes": each, "path": None} for each in contents]
    pyarrow.parquet.write_table(pyarrow.table({column: cells, "label": labels}), path)
    return path


def test_clips_are_mixed_down_resampled_and_batched(tmp_path):
    stereo = [np.stack([1.5 * tone(n, 44100), 0.5 * tone(n, 44100)], 1) for n in range(6)]
    files = {f"take.{'abcdef'[n]}.flac": clip(each, 44100, "FLAC") for n, each in enumerate(stereo)}
    data = write_files(tmp_path / "clips", files | {"broken.wav": b"RIFF"})
    raw, out = run_job(
        tmp_path, model=sound_model(), data=data, method="max", preprocess={"sample_rate": 8000}
    )
    expected = read_ranges(
        calibrate(tmp_path, sound_model(), {"x": np.float32([tone(n, 8000) for n in range(6)])})[1]
    )
    for field in ("count", "min", "max"):
        assert read_ranges(out)["u"][field] == pytest.approx(expected["u"][field], rel=0.005)
    assert raw.provenance["spans"]["x"] == {"min": [1, 9], "max": [6, 800]}
    assert [each.code for each in raw.warnings if "broken.wav" in each.message] == ["sample_left_out"]


def test_clips_in_parquet_follow_a_preprocessor_config(tmp_path):
    waves = np.float32([tone(n, 8000) for n in range(6)])
    table = write_parquet(tmp_path / "t.parquet", "audio", [clip(each, 8000) for each in waves], range(6))
    (config := tmp_path / "config.json").write_text('{"sampling_rate": 8000, "do_normalize": true}')
    normalised = np.stack([(each - each.mean()) / np.sqrt(each.var() + 1e-7) for each in waves])
    assert_same_statistics(
        run_job(tmp_path, model=sound_model(), data=table, method="max", preprocess=config),
        calibrate(tmp_path, sound_model(), {"x": normalised}),
    )


@pytest.mark.parametrize("kept_in", ["folders", "folders for evaluation", "parquet"])
def test_pictures_get_their_classes_from_folders_or_a_column(tmp_path, kept_in):
    model, (pixels, labels, contents) = picture_model(), coloured(12)
    (config := tmp_path / "config.json").write_text('{"size": 4, "rescale_factor": 0.5}')
    if kept_in == "parquet":
        spec = {"data": write_parquet(tmp_path / "t.parquet", "image", contents, labels)}
    elif kept_in == "folders for evaluation":
        files = {f"{('ant', 'dog', 'eel')[n % 3]}/{n}.png": each for n, each in enumerate(contents)}
        loose = {f"{n}.png": each for n, each in enumerate(contents)}
        spec = {"label_key": "folder", "data": write_files(tmp_path / "calib", loose)}
        spec["eval_data"] = write_files(tmp_path / "val", files)
    else:
        files = {f"{('Zebra', 'ant', 'bee/wild')[n % 3]}/{n}.png": each for n, each in enumerate(contents)}
        without_zebras = {name: each for name, each in files.items() if "Zebra" not in name}
        spec = {"label_key": "folder", "data": write_files(tmp_path / "train", files)}
        spec["eval_data"] = write_files(tmp_path / "val", without_zebras)
    raw = run_job(tmp_path, model=model, method="max", preprocess=config, **spec)
    assert_same_statistics(raw, calibrate(tmp_path, model, {"x": pixels * np.float32(0.5)}))
    assert raw[0].quality.accuracy == 100


def test_clips_are_scaled(tmp_path):
    waves = np.float32([tone(n, 8000) for n in range(6)])
    data = write_files(tmp_path / "clips", {f"{n}.wav": clip(each, 8000) for n, each in enumerate(waves)})
    steps = {"sample_rate": 8000, "scale": 32768, "mean": 16, "std": 4}
    assert_same_statistics(
        run_job(tmp_path, model=sound_model(), data=data, method="max", preprocess=steps),
        calibrate(tmp_path, sound_model(), {"x": (waves * 32768 - 16) / 4}),
    )


@pytest.fixture
def jobs(tmp_path, tokenizer):
    """A spec for each kind of data."""
    (config := tmp_path / "config.json").write_text('{"size": 4}')
    pictures = write_files(tmp_path / "pictures", {"0.png": coloured(1)[2][0]})
    return {
        "pictures": {"model": picture_model(), "data": pictures, "preprocess": {"mean": 0.5}},
        "config": {"model": picture_model(), "data": pictures, "preprocess": {"config": config}},
        "sound": {
            "model": sound_model(),
            "data": write_files(tmp_path / "clips", {"0.wav": clip(tone(0, 8000), 8000)}),
            "preprocess": {"sample_rate": 8000},
        },
        "text": {
            "model": text_model(5),
            "data": write_files(tmp_path / "texts", {"t.txt": b"good film"}),
            "preprocess": {"tokenizer": tokenizer},
        },
        "arrays": {
            "model": picture_model(),
            "data": write_shards(tmp_path / "arrays", {"x": normal(2, 3, 4, 4)}),
            "preprocess": {},
        },
    }


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("pictures", "normalize", True),
        ("pictures", "max_length", 8),
        ("pictures", "column", "image"),
        ("config", "normalize", False),
        ("sound", "size", 8),
        ("sound", "column", "audio"),
        ("sound", "mean", [0.1, 0.2]),
        ("text", "scale", 2),
        ("text", "padding", "longest"),
        ("text", "first_position", 2),
        ("arrays", "mean", 0.5),
        ("arrays", "sample_rate", 8000),
    ],
)
def test_a_field_with_nothing_to_do_is_refused_by_name(tmp_path, jobs, kind, field, value):
    jobs[kind]["preprocess"][field] = value
    error = refusal(tmp_path, **jobs[kind])
    assert (error.code, field in error.message) == ("invalid_preprocess", True)


@pytest.mark.parametrize("kind", ["pictures", "config", "sound", "text", "arrays"])
def test_a_spec_with_its_defaults_filled_in_runs_again(tmp_path, jobs, kind):
    whole = InProcessJob(tmp_path, method="max", **jobs[kind]).spec.model_dump(mode="json")
    manifest, _ = run_job(tmp_path, **whole)
    assert manifest.state == "succeeded"
    assert "option_ignored" not in [each.code for each in manifest.warnings]


def test_fields_for_pictures_serve_where_only_one_set_has_pictures(tmp_path, jobs):
    spec = jobs["pictures"] | {"eval_data": jobs["arrays"]["data"]}
    assert run_job(tmp_path, method="max", quality={"min_sqnr_db": 0}, **spec)[0].state == "succeeded"


def test_options_for_reading_that_have_no_effect_are_named(tmp_path):
    without_data, _ = run_job(tmp_path, model=picture_model(), precision="fp16", preprocess={"mean": 0.5})
    model = parse_model("g (float[2,16] x) => (float[2,16] y) { y = MatMul(x, w) }", w=CLASSES)
    fixed, _ = calibrate(tmp_path, model, {"x": normal(4, 16)}, batch_size=4)
    for manifest, field in ((without_data, "preprocess"), (fixed, "batch_size")):
        assert [each.code for each in manifest.warnings if field in each.message] == ["option_ignored"]


def test_statistics_are_not_reused_once_shards_are_read_otherwise(tmp_path, jobs, monkeypatch):
    def reused():
        return run_job(tmp_path, method="max", **jobs["pictures"])[0].provenance["calibration"][
            "reused_shards"
        ]

    assert [reused(), reused()] == [0, 1]
    monkeypatch.setattr(shard_records, "READING_VERSION", 0)
    assert reused() == 0


def test_a_table_beside_shards_is_a_stray(tmp_path):
    np.save(content := io.BytesIO(), normal(4, 800))
    batch = {"x": {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}}
    data = write_files(tmp_path / "data", {"inputs.json": json.dumps([batch]).encode()})
    write_parquet(data / "about.parquet", "notes", [b"none"], [0])
    manifest, _ = run_job(tmp_path, model=sound_model(), data=data, method="max")
    assert [each.code for each in manifest.warnings if "about.parquet" in each.message] == ["stray_files"]


def picture_model():
    graph = """g (float[N,3,4,4] x) => (float[N,3] y) {
        c = Conv(x, w)  y = ReduceMean<axes=[2,3], keepdims=0>(c) }"""
    return parse_model(graph, w=np.eye(3, dtype="f").reshape(3, 3, 1, 1))


def coloured(count):
    """Pixels, labels and PNG files, for a model that names the brightest channel."""
    random = np.random.default_rng(0)
    pixels, labels = random.integers(0, 100, (count, 4, 4, 3), np.uint8), np.arange(count) % 3
    pixels[np.arange(count), ..., labels] = 255
    contents = []
    for each in pixels:
        Image.fromarray(each).save(content := io.BytesIO(), "PNG")
        contents.append(content.getvalue())
    return pixels.transpose(0, 3, 1, 2), labels, contents


PLAIN_PIXELS = {"method": "max", "preprocess": {"scale": 1}}


def test_loose_pictures_are_batched_equal_their_arrays_and_are_mostly_reused(tmp_path):
    pixels, _, contents = coloured(300)
    files = {f"{n // 2:03d}.{('jpg', 'png')[n % 2]}": each for n, each in enumerate(contents)}
    data = write_files(tmp_path / ".set", files | {"broken.jpg": b"\xff\xd8\xff"})
    raw = run_job(tmp_path, model=picture_model(), data=data, **PLAIN_PIXELS)
    assert_same_statistics(raw, calibrate(tmp_path, picture_model(), {"x": np.float32(pixels)}))
    assert raw[0].provenance["spans"]["x"]["max"] == [32, 3, 4, 4]
    assert [each.code for each in raw[0].warnings if "broken" in each.message] == ["sample_left_out"]
    write_files(data, {"000-new.png": contents[0]})
    again = run_job(tmp_path, model=picture_model(), data=data, **PLAIN_PIXELS)[0].provenance["calibration"]
    assert (again["samples"], again["shards"], again["reused_shards"]) == (301, 6, 5)


@pytest.mark.parametrize("has_names", [True, False])
def test_uploaded_pictures_find_their_labels_in_a_list_despite_a_broken_one(tmp_path, has_names):
    _, labels, contents = coloured(70)
    files = {f"take.v{n:02d}.png": each * (n != 5) for n, each in enumerate(contents)}
    lines = [(name, label)[not has_names :] for name, label in zip(files, labels, strict=True)]
    metric = {"type": "classification", "labels": str(write_table(tmp_path / "truth.txt", lines))}
    spec = JobSpec(
        model=str(write_model(picture_model(), tmp_path / "m.onnx")),
        data=[str(write_files(tmp_path / "set", files))],
        quality={"metrics": [metric]},
        **PLAIN_PIXELS,
    )
    sent = upload_sources(spec, StoreUploader(FolderStore(tmp_path / "store")))
    quality = run_job(tmp_path, **sent.model_dump(mode="json", exclude_defaults=True))[0].quality
    assert (quality.samples, quality.metrics[0].float_value) == (69, 100)


def test_one_picture_in_both_sets_is_noticed(tmp_path):
    data = write_files(tmp_path / "set", {f"{n}.png": each for n, each in enumerate(coloured(6)[2])})
    manifest, _ = run_job(
        tmp_path, model=picture_model(), data=data, eval_data=data / "[01].png", **PLAIN_PIXELS
    )
    assert [each.code for each in manifest.warnings if "1.png" in each.message] == ["not_held_out"]


@pytest.mark.parametrize("suffix", [".tsv", ".jsonl", ".parquet"])
def test_one_large_file_is_collected_by_several_tasks(tmp_path, tokenizer, suffix):
    texts, path = (
        [f"{text} {'film ' * (row % 11)}" for row, text in enumerate(TEXTS * 7)],
        tmp_path / f"t{suffix}",
    )
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
    else:
        rows = ["text", *texts] if suffix == ".tsv" else [json.dumps({"text": each}) for each in texts]
        path.write_text("\n".join(rows))
    job = InProcessJob(
        tmp_path, model=text_model(), data=path, method="max", preprocess={"tokenizer": tokenizer}
    )
    calibration = job.finish()[0].provenance["calibration"]
    assert (calibration["samples"], calibration["shards"], job.stages.count("collect")) == (1050, 17, 5)


@pytest.mark.parametrize("kind", ["text", "pictures"])
def test_raw_data_is_read_from_s3_and_its_shards_are_kept_there(tmp_path, tokenizer, bucket, kind):
    root, (pixels, labels, contents) = f"s3://{bucket}", coloured(70)
    if kind == "text":
        files = {"set/t.txt": "\n".join(TEXTS).encode(), "tokenizer.json": tokenizer.read_bytes()}
        model, arrays = text_model(5), encoded(TEXTS, 5)
        options = {"method": "max", "preprocess": {"tokenizer": f"{root}/tokenizer.json"}}
    else:
        files = {f"set/{label}/{n}.png": contents[n] for n, label in enumerate(labels)}
        model, arrays = picture_model(), {"x": np.float32(pixels), "label": labels}
        options = PLAIN_PIXELS | {"label_key": "folder"}
    for key, content in files.items():
        open_store(root).write(key, content)
    settings = Settings(
        home=tmp_path / "home",
        store_url=f"{root}/store",
        allowed_sources=[root],
        allow_local_paths=True,
        threads=1,
    )
    expected, folder = calibrate(tmp_path, model, arrays)
    for reused in (False, True):
        job = InProcessJob(tmp_path, settings, model=model, data=f"{root}/set/", **options)
        job.store = open_store(f"{root}/store")
        job.run()
        manifest = read_manifest(job.store, job.id)
        assert json.loads(job.store.read(f"jobs/{job.id}/ranges.json"))["tensors"] == read_ranges(folder)
        assert manifest.quality.accuracy == expected.quality.accuracy
        calibration = manifest.provenance["calibration"]
        assert calibration["reused_shards"] == calibration["shards"] * reused


@pytest.mark.parametrize(
    ("wave", "others", "expected"),
    [
        ("float[N,1000,1]", "int64[N] lengths", [800, 400]),
        ("float[N,1,1000]", "int32[N,1] audio_len", [800, 400]),
        ("float[N,1000]", "float[N] wav_lens", [0.8, 0.4]),
        ("float[N,1000,1]", "int64 sr", [8000]),
    ],
)
def test_a_clip_takes_any_layout_and_gives_its_length(tmp_path, wave, others, expected):
    name = others.split()[1]
    model = parse_model(
        f"g ({wave} x, {others}) => ({wave} y, {others}2) {{ y = Neg(x)  {name}2 = Neg({name}) }}"
    )
    waves = [tone(0, 8000), tone(1, 8000)[:400]]
    data = write_files(tmp_path / "clips", {f"{n}.wav": clip(each, 8000) for n, each in enumerate(waves)})
    job = InProcessJob(tmp_path, model=model, data=data, precision="fp32", preprocess={"sample_rate": 8000})
    (batch,) = evaluation_samples(job.task(), job.run(until="gate"))
    assert batch.inputs[name].ravel() == pytest.approx(expected)
    np.testing.assert_allclose(batch.inputs["x"][1].ravel(), np.pad(waves[1], (0, 600)), atol=1e-6)
