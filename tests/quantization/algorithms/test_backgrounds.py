import numpy as np
import pytest

from calibrant_workers.quantization.algorithms.backgrounds import Backgrounds
from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from tests.support.models import normal


def aligned(rows, centred):
    extremes = np.stack([rows.min(0), rows.max(0)])
    before = Rescaling(np.ones(rows.shape[1], np.float32), extremes.mean(0) if centred else None)
    amax = abs(before(extremes)).max()
    return before, Backgrounds(rows, extremes).aligned(before, amax), amax / 127


@pytest.mark.parametrize("centred", [False, True])
def test_the_value_that_fills_a_channel_lands_on_a_level(centred):
    rows, background = normal(256, 16), np.linspace(0.1, 1.5, 16, dtype=np.float32) * (-1) ** np.arange(16)
    rows[::5] = background
    before, after, step = aligned(rows, centred)

    levels = [each(background) / step for each in (before, after)]
    assert abs(levels[0] - np.rint(levels[0])).max() > 0.3
    assert levels[1] == pytest.approx(np.rint(levels[1]), abs=1e-3)
    assert abs(after(rows)).max() / step <= 127.5


def test_a_value_at_which_a_channel_saturates_is_not_taken_for_it():
    rows, background = np.maximum(normal(256, 16), 0), np.linspace(0.1, 1.5, 16, dtype=np.float32)
    rows[::10] = background
    _, after, step = aligned(rows, centred=True)
    assert after(background) / step == pytest.approx(np.rint(after(background) / step), abs=1e-3)


@pytest.mark.parametrize("rows", [normal(256, 16), normal(3, 16)])
def test_channels_without_one_are_not_stretched(rows):
    before, after, _ = aligned(rows, centred=False)
    assert np.array_equal(before(rows), after(rows))
