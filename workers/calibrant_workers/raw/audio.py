"""Turning a WAV or FLAC clip into the waveform that a model takes."""

import io
import math

import numpy as np
import soundfile
from scipy.signal import resample_poly

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess
from calibrant_workers.raw.lengths import fixed_length
from calibrant_workers.shards.column import Array
from calibrant_workers.shards.errors import DamageError, parsing
from calibrant_workers.signature import TensorSpec
from calibrant_workers.wording import listing

_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC")
_MOST_VALUES = 1 << 26
_HIGHEST_RATE = 384_000


class AudioDecoder:
    def __init__(self, inputs: list[TensorSpec], steps: Preprocess) -> None:
        self._steps, self._masks = steps, [each for each in inputs if "mask" in each.name.lower()]
        waves = [each for each in inputs if each not in self._masks]
        if len(waves) != 1 or "float" not in waves[0].dtype or {*(waves[0].shape or ())[1:-1]} - {1}:
            shown = listing([f"{each.name} {each.shown_shape}" for each in inputs])
            raise CalibrantError(
                "invalid_preprocess",
                f"a clip gives one channel of sound and its mask, but the model takes {shown}; save its "
                "inputs, such as spectrograms, as .npz",
            )
        if len(steps.mean) > 1 or len(steps.std) > 1:
            raise CalibrantError("invalid_preprocess", "a clip has one channel, so give one mean and one std")
        self._wave, self._length = waves[0], fixed_length(waves[0], steps)

    def __call__(self, content: bytes) -> dict[str, Array]:
        steps, wave = self._steps, self._resampled(content)[: self._length or self._steps.max_length]
        padding = 0, (self._length or len(wave)) - len(wave)
        mask = np.pad(np.ones(len(wave)), padding)
        if not self._masks and steps.normalize != "before_padding":
            wave = np.pad(wave, padding)  # To such a model it is silence in the clip.
        if steps.normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        wave = (wave * (steps.own_scale or 1) - steps.mean[0]) / steps.std[0]
        arrays = [(self._wave, np.pad(wave, (0, len(mask) - len(wave)))), *((m, mask) for m in self._masks)]
        return {
            tensor.name: values.astype(tensor.dtype).reshape(*[1] * (len(tensor.shape or "NT") - 1), -1)
            for tensor, values in arrays
        }

    def _resampled(self, content: bytes) -> Array:
        wanted = self._steps.sample_rate
        assert wanted is not None
        with parsing("it is not a sound WAV or FLAC file"), soundfile.SoundFile(io.BytesIO(content)) as file:
            rate = file.samplerate
            if file.format not in _FORMATS or not 0 < rate <= _HIGHEST_RATE:
                raise DamageError(
                    f"it is {file.format} at {rate:,} Hz, not WAV or FLAC at up to {_HIGHEST_RATE:,}"
                )
            if file.frames * max(file.channels, wanted / rate) > _MOST_VALUES:
                raise DamageError(f"it is over the limit of {_MOST_VALUES:,} values; cut it into clips")
            wave = file.read(dtype="float32", always_2d=True).mean(1)
        if not wave.size:
            raise DamageError("it is empty")
        common = math.gcd(rate, wanted)
        return np.asarray(resample_poly(wave, wanted // common, rate // common))
