"""Whisper's log-mel spectrogram."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import get_window

from calibrant.spec.data import LogMel
from calibrant_workers.arrays import Array

_DECADES = 8  # Kept below the loudest value.
# Slaney's scale is linear up to a knee, and logarithmic from there.
_KNEE_HZ, _KNEE_MEL, _MELS_PER_NEPER = 1000, 15, 27 / np.log(6.4)
_HIGHEST_HZ = 8000


def log_mel(wave: Array, rate: int, form: LogMel) -> Array:
    """Return [bins, frames], with a frame for each whole hop."""
    frames = sliding_window_view(np.pad(wave, form.n_fft // 2, "reflect"), form.n_fft)[:: form.hop_length]
    power = np.abs(np.fft.rfft(frames[: len(wave) // form.hop_length] * get_window("hann", form.n_fft))) ** 2
    levels = np.log10(np.maximum(_filters(rate, form.n_fft, form.bins) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max(initial=-np.inf) - _DECADES) + 4) / 4)


@cache
def _filters(rate: int, n_fft: int, bins: int) -> Array:
    """Triangles of equal area."""
    mels = np.linspace(0, _KNEE_MEL + np.log(_HIGHEST_HZ / _KNEE_HZ) * _MELS_PER_NEPER, bins + 2)
    edges = _KNEE_HZ * np.where(
        mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) / _MELS_PER_NEPER)
    )
    hertz = np.fft.rfftfreq(n_fft, 1 / rate)
    return np.array(
        [np.interp(hertz, each, [0, 2 / np.ptp(each), 0]) for each in sliding_window_view(edges, 3)]
    )
