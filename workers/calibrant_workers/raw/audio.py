"""Turning a WAV or FLAC clip into the waveform that a model takes."""

import io
import math
import re
from typing import Any

import numpy as np
import soundfile
from scipy.signal import resample_poly

from calibrant.errors import CalibrantError
from calibrant.spec.data import LogMel, Preprocess
from calibrant_workers.arrays import Array
from calibrant_workers.raw.lengths import fixed_length
from calibrant_workers.raw.spectrogram import log_mel
from calibrant_workers.shards.errors import DamageError, parsing
from calibrant_workers.signature import TensorSpec
from calibrant_workers.wording import listing

_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC")
_MOST_VALUES = 1 << 26
_HIGHEST_RATE = 384_000


class AudioDecoder:
    def __init__(self, inputs: list[TensorSpec], steps: Preprocess) -> None:
        self._steps, self._roles = steps, [(each, _role(each)) for each in inputs]
        waves = [each for each, role in self._roles if role == "wave"]
        wide = [axis for axis, size in enumerate(waves[0].shape or ()) if axis and size != 1] if waves else []
        if steps.log_mel:
            self._length = _spectrogram_length(inputs, steps, steps.log_mel)
            return
        if len(waves) != 1 or "float" not in waves[0].dtype or len(wide) > 1:
            shown = listing([f"{each.name} {each.shown_shape}" for each in inputs])
            raise CalibrantError(
                "invalid_preprocess",
                f"a clip gives one channel of sound, its mask, length and rate, but the model takes {shown}; "
                "give log_mel for Whisper's spectrograms, or save its inputs as .npz",
            )
        if len(steps.mean) > 1 or len(steps.std) > 1:
            raise CalibrantError("invalid_preprocess", "a clip has one channel, so give one mean and one std")
        self._length = fixed_length(waves[0], steps, *wide)

    def __call__(self, content: bytes) -> dict[str, Array]:
        steps, wave = self._steps, self._resampled(content)[: self._length or self._steps.max_length]
        padding = 0, (self._length or len(wave)) - len(wave)
        mask = np.pad(np.ones(len(wave)), padding)
        is_masked = any(role in ("mask", "length", "share") for _, role in self._roles)
        if not is_masked and steps.normalize != "before_padding":
            wave = np.pad(wave, padding)  # To such a model it is silence in the clip.
        if steps.normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        wave = (wave * (steps.own_scale or 1) - steps.mean[0]) / steps.std[0]
        if steps.log_mel and steps.sample_rate:
            tensor = self._roles[0][0]
            return {
                tensor.name: log_mel(wave, steps.sample_rate, steps.log_mel)[np.newaxis].astype(tensor.dtype)
            }
        values = {
            "wave": np.pad(wave, (0, len(mask) - len(wave))),
            "mask": mask,
            "length": mask.sum(),
            "share": mask.mean(),
            "rate": steps.sample_rate,
        }
        return {tensor.name: _as_sample(tensor, values[role]) for tensor, role in self._roles}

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


def _spectrogram_length(inputs: list[TensorSpec], steps: Preprocess, form: LogMel) -> int | None:
    """What every clip is padded to, if anything."""
    frames = (inputs[0].shape or [None])[-1]
    length = steps.max_length or (frames * form.hop_length if isinstance(frames, int) else None)
    shape = [1, form.bins, (length or 0) // form.hop_length]
    if inputs[1:] or not inputs[0].accepts(shape):
        shown = listing([f"{each.name} {each.shown_shape}" for each in inputs])
        message = (
            f"log_mel gives one input of {shape[1:]}, but the model takes {shown}; check bins and max_length"
        )
        raise CalibrantError("invalid_preprocess", message)
    return length


def _role(tensor: TensorSpec) -> str:
    name, shape = tensor.name.lower(), tensor.shape
    if "mask" in name:
        return "mask"
    if shape is None or {*shape[1:]} - {1}:
        return "wave"
    if name in ("sr", "sample_rate", "sampling_rate"):
        return "rate"
    if name == "wav_lens" and "float" in tensor.dtype:  # SpeechBrain's, as a share of the padded length.
        return "share"
    return "length" if re.search("len|n(um)?_samples", name) else "wave"


def _as_sample(tensor: TensorSpec, values: Any) -> Array:
    """With the values along the one axis after the batch that is not 1."""
    shape = [1, None] if tensor.shape is None else tensor.shape
    sizes = [-1 if size != 1 and (axis or len(shape) == 1) else 1 for axis, size in enumerate(shape)]
    return np.array(values, tensor.dtype).reshape(sizes)
