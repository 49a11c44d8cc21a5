from itertools import islice

import pytest

from calibrant.embedded.workers import gpus_in_turn
from calibrant.hardware.machine import Machine


@pytest.mark.parametrize(
    ("visible", "like", "expected"),
    [
        (None, None, [None] * 3),
        (None, [0], [None] * 3),
        (None, [0, 2], ["0", "2", "0"]),
        ("3, GPU-8932f937,1", [0, 1, 2], ["3", "GPU-8932f937", "1"]),
    ],
)
def test_workers_take_the_like_gpus_that_they_may_see_in_turn(monkeypatch, visible, like, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = Machine(os="linux", architecture="x86_64", like_gpus=like)
    assert list(islice(gpus_in_turn(machine), 3)) == expected
