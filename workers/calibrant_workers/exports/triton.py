"""Triton model repositories: one for each classic TensorRT version, since a server links only one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from calibrant.manifest import Engine


@dataclass
class Repositories:
    configs: dict[str, bytes] = field(default_factory=dict)
    plans: dict[str, str] = field(default_factory=dict)  # From a path here to the engine's own path.


def write_repositories(name: str, engines: Sequence[Engine]) -> Repositories:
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
        repositories.configs[f"{folder}/config.pbtxt"] = _config(model, list(by_target.values()))
        for target, engine in by_target.items():
            repositories.plans[f"{folder}/1/{target}.plan"] = str(engine.path)
    return repositories


def _config(model: str, engines: Sequence[Engine]) -> bytes:
    """Triton reads the inputs, the outputs and the batch size from the plan itself."""
    lines = [f'name: "{model}"', 'platform: "tensorrt_plan"']
    for engine in engines:
        major, minor = divmod(int(engine.target.removeprefix("sm")), 10)
        lines.append(f'cc_model_filenames {{ key: "{major}.{minor}" value: "{engine.target}.plan" }}')
    profiles = len(engines[0].details.get("profiles", []))
    if profiles > 1:  # Otherwise it uses only the first.
        numbers = ", ".join(f'"{number}"' for number in range(profiles))
        lines.append(f"instance_group {{ kind: KIND_GPU profile: [{numbers}] }}")
    return "".join(f"{line}\n" for line in lines).encode()
