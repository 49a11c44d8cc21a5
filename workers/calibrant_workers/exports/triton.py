"""Triton model repositories: one for each classic TensorRT version, since a server links only one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from calibrant.manifest import Engine
from calibrant_workers.signature import TensorSpec


@dataclass
class Repositories:
    configs: dict[str, bytes] = field(default_factory=dict)
    plans: dict[str, str] = field(default_factory=dict)  # From a path here to the engine's own path.


def write_repositories(
    name: str, engines: Sequence[Engine], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Repositories:
    """A GPU's first engine joins the model `name`; a further one joins `name-<precision>`."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".") or "model"
    models: dict[tuple[str, str], dict[str, Engine]] = {}
    for engine in engines:
        if engine.runtime == "tensorrt" and engine.path:
            version = str(engine.runtime_version)
            taken = models.get((version, name), {}).get(engine.target)
            model = f"{name}-{engine.precision}" if taken and taken.precision != engine.precision else name
            models.setdefault((version, model), {}).setdefault(engine.target, engine)

    repositories = Repositories()
    for (version, model), by_target in models.items():
        folder = f"triton/{version}/{model}"
        built = list(by_target.values())
        unbatched = [] if _is_batched(inputs, outputs) else _unbatched(inputs, built[0])
        repositories.configs[f"{folder}/config.pbtxt"] = _config(model, built, unbatched)
        for target, engine in by_target.items():
            repositories.plans[f"{folder}/1/{target}.plan"] = str(engine.path)
    return repositories


def scalars(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> list[str]:
    """Triton has no tensor without an axis, so it loads no model that has one of these."""
    return [each.name for each in (*inputs, *outputs) if each.shape is not None and not each.shape]


def _is_batched(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    """Whether Triton may join requests along the first axis of every input, and split every output there."""
    first_axes = {tensor.shape[0] if tensor.shape else None for tensor in (*inputs, *outputs)}
    is_shared = len(first_axes) == 1 and all(size == 1 or isinstance(size, str) for size in first_axes)
    return is_shared and not any(each.is_shape or each.mixes_rows or each.named_batch_axis for each in inputs)


def _unbatched(inputs: Sequence[TensorSpec], engine: Engine) -> list[str]:
    """Triton takes a batch size of 0 for none given. What stops its guessing is an input's whole shape."""
    lines = ["max_batch_size: 0"]
    for tensor in inputs:
        profiles = [] if tensor.is_shape else engine.details.get("profiles", [])
        shapes = [
            each[tensor.name][end] for each in profiles if tensor.name in each for end in ("min", "max")
        ]
        axes = [set(sizes) for sizes in zip(*shapes or [tensor.shape or []], strict=True)]
        dims = [size if not others and isinstance(size, int) else -1 for size, *others in axes]
        lines.append(f"input {{ name: {json.dumps(tensor.name, ensure_ascii=False)} dims: {dims} }}")
    return lines


def _config(model: str, engines: Sequence[Engine], unbatched: list[str]) -> bytes:
    """Triton reads from the plan whatever is not said of the inputs, the outputs and the batch size."""
    lines = [f'name: "{model}"', 'platform: "tensorrt_plan"', *unbatched]
    for engine in engines:
        major, minor = divmod(int(engine.target.removeprefix("sm")), 10)
        lines.append(f'cc_model_filenames {{ key: "{major}.{minor}" value: "{engine.target}.plan" }}')
    # Any other GPU would look for model.plan.
    portable = (each for each in engines if each.details.get("hardware_compatibility") == "ampere_plus")
    lines += [f'default_model_filename: "{each.target}.plan"' for each in portable][:1]
    profiles = len(engines[0].details.get("profiles", []))
    if profiles > 1:  # Otherwise it uses only the first.
        numbers = ", ".join(f'"{number}"' for number in range(profiles))
        lines.append(f"instance_group {{ kind: KIND_GPU profile: [{numbers}] }}")
    return "".join(f"{line}\n" for line in lines).encode()
