"""What running a float model has shown of its tensors and nodes."""

from calibrant.record import Record


class ActivationProfile(Record):
    peaks: dict[str, float] = {}  # The greatest finite magnitude of each FP32 activation.
    multiply_adds: dict[str, int] = {}
    other_multiply_adds: int = 0  # With the weights of nodes that are never quantized, such as an LSTM's.
    fp16_unsafe: dict[str, str] = {}  # Nodes that FP16 was measured to harm, with the reason.
    wide_layers: dict[str, str] = {}  # They multiply in INT8, with scales, a bias and a result in FP32.

    @property
    def all_multiply_adds(self) -> int:
        return sum(self.multiply_adds.values()) + self.other_multiply_adds
