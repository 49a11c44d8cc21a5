"""What is known of a generative model, and what that makes of a job's spec."""

from calibrant.record import Record
from calibrant.sources.reader import SourceFile
from calibrant.spec import JobSpec
from calibrant.spec.metrics import Metric


class Generation(Record):
    """How a folder's graphs make a text, as its config.json and generation_config.json say."""

    encoder: str | None = None  # These three name parts.
    prompt: str
    step: str | None = None  # Without caches, every call is a prompt.
    context: int
    heads: int = 1
    start: list[int | None] = []  # What a decoder begins with after an encoder. None is for the language.
    languages: dict[str, int] = {}  # Those that it may choose among.
    ends: list[int] = []
    suppressed: list[int] = []
    suppressed_first: list[int] = []
    tokenizer: SourceFile | None = None


def transcription_of(spec: JobSpec) -> Metric:
    """The spec's own, or the one that an encoder and a decoder get unasked."""
    given = (each for each in spec.quality.metrics if each.type == "transcription")
    return next(given, Metric(type="transcription"))


def own_spec(spec: JobSpec, part: str | None, generation: Generation | None) -> JobSpec:
    """As it holds for one graph. Texts differ in length, so `batch_size` is only for the profiles."""
    if generation is None:
        return spec
    is_scored = part in (None, generation.prompt)
    metrics = [
        m
        for m in spec.quality.metrics
        if is_scored and not (generation.encoder and m.type == "transcription")
    ]
    quality = spec.quality.model_copy(update={"metrics": metrics})
    return spec.model_copy(
        update={"batch_size": 1 if spec.data or spec.eval_data else None, "quality": quality}
    )
