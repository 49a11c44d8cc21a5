import pytest

from calibrant.embedded.builders import builds_at_once
from calibrant.spec import JobSpec
from calibrant.system.settings import MIB, Settings

CARDS = ["t4", "rtx3080", "rtx4090"]


@pytest.mark.parametrize(
    ("targets", "cores", "model_mib", "expected"),
    [
        (CARDS, 8, 1, 3),
        (["rtx3080", "rtx3090"], 8, 1, 1),
        (CARDS, 2, 1, 2),
        (CARDS, 8, 100, 2),
        (CARDS, 8, 2000, 1),
        ([*CARDS, {"gpu": "v100", "runtime": "tensorrt"}], 8, 1, 1),
    ],
)
def test_builds_go_side_by_side_as_far_as_cores_and_memory_allow(targets, cores, model_mib, expected):
    settings = Settings(threads=cores, child_memory_limit=4096 * MIB, default_runtime="tensorrt-rtx")
    spec = JobSpec(model="m.onnx", precision="fp16", targets=targets)
    assert builds_at_once(spec, settings, model_mib * MIB) == expected
