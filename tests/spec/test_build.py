import pytest
from pydantic import ValidationError

from calibrant.errors import SpecError
from calibrant.spec import JobSpec, Target


def spec(**fields):
    return JobSpec.model_validate({"model": "s3://bucket/m.onnx", "data": "s3://bucket/d/"} | fields)


def test_numbers_from_yaml_are_capabilities_and_versions():
    targets = spec(
        targets=[8.6, 75, {"gpu": 7.0, "version": 10.4}, {"gpu": "t4", "version": "v11.x"}]
    ).targets
    assert [(t.capability, t.version) for t in targets] == [(86, None), (75, None), (70, "10.4"), (75, "11")]


@pytest.mark.parametrize(
    "fields",
    [
        {"precision": "fp8", "targets": ["l4", "rtx3080"]},
        {"targets": [{"gpu": "rtx3080", "precision": "fp8"}]},
    ],
)
def test_fp8_before_ada_is_refused_from_the_spec_alone(fields):
    with pytest.raises(SpecError, match=r'"rtx3080".*sm86.*sm89') as raised:
        spec(**fields)
    assert raised.value.code == "fp8_unsupported"


@pytest.mark.parametrize("target", ["t4", "v100", {"gpu": "a10", "version": "8.6"}])
def test_int4_before_ampere_or_tensorrt_10_is_refused_from_the_spec_alone(target):
    with pytest.raises(SpecError) as raised:
        spec(precision="int4", targets=["rtx3080", target])
    assert raised.value.code == "int4_unsupported"


def test_an_older_target_may_opt_out_of_fp8():
    assert spec(precision="fp8", targets=["l4", {"gpu": "t4", "precision": "fp16"}]).precisions == {
        "fp8",
        "fp16",
    }


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"runtime": "tensorrt", "targets": [{"gpu": "v100", "version": "10.5"}]}, r"V100.*10\.4"),
        ({"targets": [{"gpu": "t4", "runtime": "tensorrt-rtx", "version": "10.4"}]}, "set runtime: tensorrt"),
        ({"targets": ["t4"], "builder": {"hardware_compatibility": "ampere_plus"}}, "older than Ampere"),
    ],
)
def test_impossible_targets_are_refused(fields, reason):
    with pytest.raises(SpecError, match=reason) as raised:
        spec(**fields)
    assert raised.value.code == "invalid_target"


def test_a_version_is_only_numbers_and_a_plugin_only_a_file_name():
    with pytest.raises(ValidationError, match=r'"latest".*version'):
        Target(gpu="t4", version="latest")
    with pytest.raises(ValidationError, match="plugins"):
        spec(builder={"plugins": ["../lib.so"]})
