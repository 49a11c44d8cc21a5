"""ranges.json: every observed tensor, by its name in the model."""

from calibrant.record import Record

RANGES_FORMAT = 1


class Smoothing(Record):
    """The tensor's channels are rescaled before its Q, which therefore sees another range."""

    strength: float
    amax: float
    folded: bool
    shift: float = 0  # Taken from a ReLU's result, so that it uses the negative levels too.


class TensorRange(Record):
    """The figures describe the float model. They are null where no finite value was seen."""

    amax: float | None
    min: float | None
    max: float | None
    count: int
    nan: int
    posinf: int
    neginf: int
    quantized: bool
    scale: float | None = None
    smoothing: Smoothing | None = None
    float_because: str | None = None


class Ranges(Record):
    format: int = RANGES_FORMAT
    method: str
    tensors: dict[str, TensorRange]
