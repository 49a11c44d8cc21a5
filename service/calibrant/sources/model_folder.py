"""A model as a folder, as Optimum exports it: which of its files a job reads."""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress

from calibrant.errors import SpecError
from calibrant.spec.names import tidy_name

ENCODER, DECODER, STEP, MERGED = (
    "encoder_model",
    "decoder_model",
    "decoder_with_past_model",
    "decoder_model_merged",
)
CONFIG, GENERATION, TOKENIZER, PROCESSOR = DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "preprocessor_config.json",
)
_MOST_PARTS = 8
# Hubs keep such copies of a graph beside it.
_COPY = re.compile(r"(.+?)[_.-](fp(8|16|32).*|[qb]?u?int[48].*|quantized|optimized|q4(f16)?|q8|bnb4|O[1-4])")
_WEIGHTS = (".safetensors", ".bin", ".h5", ".msgpack")
# By the end of a class's name. Optimum cannot tell a local checkpoint's task by itself.
_TASKS = {
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "(ConditionalGeneration|MTModel)": "text2text-generation-with-past",
    "(CausalLM|LMHeadModel)": "text-generation-with-past",
    "CTC": "automatic-speech-recognition",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "MaskedLM": "fill-mask",
    "AudioClassification": "audio-classification",
    "ImageClassification": "image-classification",
    "ObjectDetection": "object-detection",
    "SemanticSegmentation": "semantic-segmentation",
}


def choose_graphs(paths: Collection[str], where: str, read: Callable[[str], bytes]) -> dict[str, str]:
    """Each part's file, in the order that they run. A merged decoder stands for both of its branches."""
    graphs = _graphs_in(paths, "") or _graphs_in(paths, "onnx")
    if not graphs:
        raise _without_graph(paths, where, read)
    if merged := graphs.pop(MERGED, None):  # TensorRT-RTX cannot build its If for a range of shapes.
        graphs |= {} if {DECODER, STEP} <= graphs.keys() else {DECODER: merged, STEP: merged}
    if DECODER in graphs:
        # Any other export of the same model has such a name too.
        if other := next(
            (stem for stem in graphs if not stem.startswith(("model", ENCODER, "decoder_"))), None
        ):
            cause = f"{where} has {graphs[other]} beside its decoder, and decoding has no place for that"
            raise SpecError("invalid_source", f"{cause}; remove it, or give each graph a job of its own")
        return {stem: graphs[stem] for stem in (ENCODER, DECODER, STEP) if stem in graphs}
    if len(graphs) > _MOST_PARTS:
        message = f"{where} has {len(graphs)} ONNX files, and a model may have {_MOST_PARTS} parts; name one"
        raise SpecError("invalid_source", message)
    if len(graphs) > 1 and (odd := next((stem for stem in graphs if stem != tidy_name(stem)), None)):
        message = (
            f'{graphs[odd]!r} cannot name a part; rename it, such as to "{tidy_name(odd) or "part"}.onnx"'
        )
        raise SpecError("invalid_source", message)
    return graphs


def _graphs_in(paths: Collection[str], folder: str) -> dict[str, str]:
    """Without the copies of a graph. Where the original is missing, one in float takes its name."""
    found = (path for path in sorted(paths) if posixpath.dirname(path) == folder)
    files = {posixpath.basename(path)[:-5]: path for path in found if path.lower().endswith(".onnx")}
    graphs = {}
    for stem, path in files.items():
        original = copy[1] if (copy := _COPY.fullmatch(stem)) else stem
        floats = (original, *(original + mark + kind for kind in ("fp32", "fp16") for mark in "_.-"))
        best = next((files[each] for each in floats if each in files), None)
        graphs[original if best else stem] = best or path
    return graphs


def _without_graph(paths: Collection[str], where: str, read: Callable[[str], bytes]) -> SpecError:
    if CONFIG not in paths or not any(path.endswith(_WEIGHTS) for path in paths):
        inner = next((path for path in sorted(paths) if path.lower().endswith(".onnx")), None)
        advice = (
            f"did you mean {posixpath.join(where, inner)}?" if inner else "name an .onnx file or its folder"
        )
        return SpecError("not_found", f"there is no ONNX file in {where}; {advice}")
    task = "feature-extraction"
    with suppress(LookupError, TypeError, ValueError):
        kind = json.loads(read(CONFIG))["architectures"][0]
        task = next((each for ending, each in _TASKS.items() if re.search(f"{ending}$", kind)), task)
    source = where.rstrip("/")
    name = posixpath.basename(source).partition("@")[0]
    if "://" in source:  # Optimum reads the Hub, and no bucket.
        source = "/".join(source.partition("@")[0].split("/")[2:4]) if source.startswith("hf://") else name
    command = shlex.join(["optimum-cli", "export", "onnx", "--model", source, "--task", task, f"{name}-onnx"])
    return SpecError(
        "not_exported",
        f"{where} is a checkpoint with no ONNX file; export it with `pip install 'optimum-onnx[onnxruntime]' "
        f"&& {command}`, and give the folder that this writes",
    )
