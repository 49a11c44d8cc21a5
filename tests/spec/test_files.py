"""Spec files as people save them."""

import json

import pytest

from calibrant import SpecError, load_spec
from calibrant.spec.parsing import parse_spec

YAML = """\
# Réglages
name: café
model: s3://zoo/net.onnx
targets: [t4, {gpu: rtx3080, precision: fp16}]
quality:
  min_sqnr_db: 12.5
"""
FIELDS = {
    "name": "café",
    "model": "s3://zoo/net.onnx",
    "targets": ["t4", {"gpu": "rtx3080", "precision": "fp16"}],
    "quality": {"min_sqnr_db": 12.5},
}


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_spec(tmp_path / "job.yaml")

    return load


@pytest.mark.parametrize(
    "text", [YAML, json.dumps(FIELDS, indent="\t", ensure_ascii=False)], ids=["yaml", "json"]
)
def test_encodings_and_line_ends_change_nothing(load, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            assert load(text.replace("\n", line_end).encode(encoding)) == parse_spec(FIELDS)


@pytest.mark.parametrize(
    "content",
    [
        f"---\n{YAML}...\n",
        f"{YAML}---\n",
        YAML.replace("  min", "\xa0\xa0min"),
        YAML.replace("12.5", "12.50") + "data:\nexports:\nprecision:\nobserve: QUANTIZED",
        YAML.replace("café", "cafe\N{COMBINING ACUTE ACCENT}"),
        YAML.replace("  min_sqnr_db: 12.5", "  <<: {min_sqnr_db: 1}\n  min_sqnr_db: 12.5"),
        "# Réglages\n".encode("cp1252") + YAML.encode(),
        json.dumps(FIELDS)[:-1] + ",}",
    ],
)
def test_other_ways_of_writing_the_same(load, content):
    assert load(content) == parse_spec(FIELDS)


def test_text_that_looks_like_something_else_stays_as_typed(load):
    spec = load(
        "model: s3://zoo/net.onnx\nname: 2024\nruntime: tensorrt\n"
        "targets: [8.6, {gpu: Tesla T4, version: 10.10}, {gpu: t4, version: 10.8}]\n"
        "labels: {run: 007, day: 2026-01-02, country: no, commit: 1e10, at: 12:30, 7: 1.50, ok: true}"
    )
    assert spec.name == "2024"
    assert [(target.capability, target.version) for target in spec.targets] == [
        (86, None),
        (75, "10.10"),
        (75, "10.8"),
    ]
    typed = {"run": "007", "day": "2026-01-02", "country": "no", "commit": "1e10", "at": "12:30"}
    assert spec.labels == typed | {"7": "1.50", "ok": "true"}


def test_paths_start_from_the_specs_folder(tmp_path, monkeypatch):
    for name in ("jobs/net.onnx", "net.onnx", "sets/calib/0.npz", "only-here.cache"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "jobs/a.yaml").write_text(
        "model: net.onnx\ndata: ['..\\sets\\calib', ../sets/*/0.npz]\n"
        "calib: only-here.cache\neval_data: ~/tune"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [path.resolve() for path in load_spec("jobs/a.yaml").local_paths] == [
        tmp_path / name for name in ("jobs/net.onnx", "sets/calib", "sets/*/0.npz", "tune", "only-here.cache")
    ]


def laughs():
    levels = (f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 12))
    return "labels:\n  a0: &a0 [x]\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no fields"),
        ("- model: a", "holds no fields"),
        (f"{YAML}name: again", 'line 7.*"name".*twice'),
        ('{"model": "a", "model": "b"}', '"model".*twice'),
        ('{\n// a note\n"model": "a"}', "line 2.*JSON"),
        (f"{YAML}---\n{YAML}", "2 YAML documents"),
        (YAML.replace("  min", "\tmin"), "line 6.*not tabs"),
        (f"{YAML}keep_float: [*/classifier/*]", "in quotes"),
        ('model: "C:\\models\\net.onnx"', "single quotes"),
        (YAML.encode("cp1252"), "save.*UTF-8"),
        (b"\x08\x09\x12\x07pytorch\x00\xff", "YAML or JSON"),
        ("model: !!python/object/apply:os.getcwd []", "constructor"),
        ("model: !!map a", "line 1"),
        ("model: a\ndata: !!set {a, b}", "line 2"),
        ('model: "\\U99999999"', "not a YAML"),
        ("modle: a", '"modle".*"model"'),
        (f"{YAML}eval-data: x", '"eval-data".*"eval_data"'),
        (f"{YAML}min_sqnr_db: 3", '"min_sqnr_db".*"quality.min_sqnr_db"'),
        (YAML.replace("precision", "precison"), r'"targets\[1\].precison".*"precision"'),
        (YAML.replace("12.5", "12,5"), "min_sqnr_db.*number.*12,5"),
        (YAML.replace("12.5", ".nan"), "min_sqnr_db"),
        (YAML.replace("café", "../my net"), 'try "my-net"'),
        (f"{YAML}precision: int2", "int8.*fp8.*int4.*fp16.*fp32.*int2"),
        (f"{YAML}data: job://earlier", "only `model`"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_named(load, content, message):
    with pytest.raises(SpecError, match=message) as raised:
        load(content)
    assert raised.value.code == "invalid_spec"


@pytest.mark.parametrize(
    ("content", "code", "facts"),
    [
        ("[" * 100_000, "too_deep", "32 levels"),
        ("a: " + "[" * 40 + "]" * 40, "too_deep", "32 levels"),
        (laughs(), "too_large", "500,000 values"),
        (YAML.replace("rtx3080", "rtx3800"), "unknown_gpu", '"rtx3800".*"rtx3080"'),
        (f"{YAML}precision: fp8", "fp8_unsupported", '"t4"'),
        (f"{YAML}data: https://user:secret@example.com/x", "invalid_source", "^[^@]*https://[^@]*$"),
    ],
    ids=lambda value: value[-30:],
)
def test_some_faults_have_a_code_of_their_own(load, content, code, facts):
    with pytest.raises(SpecError, match=facts) as raised:
        load(content)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("/home/me/ResNet 50 (v2).onnx", "ResNet-50-v2"),
        ("s3://models/sst2/model.onnx", "sst2"),
        ("/hub/minilm/onnx/model.onnx", "minilm"),
        (f"store://uploads/{'a' * 64}/model.onnx", "model"),
    ],
)
def test_the_default_name(model, name):
    assert parse_spec({"model": model}).model_name == name
