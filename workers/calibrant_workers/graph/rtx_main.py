"""TensorRT-RTX's side of `rtx.py`: a question on each line in, and an answer on each line out.

It is run as a script, and imports nothing else, so that it starts in a moment.
"""

import importlib
import json
import os
import signal
import sys
from typing import Any

_MOST_SECONDS = 60


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # TensorRT prints too.
    trt = importlib.import_module("tensorrt_rtx")
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            errors.extend([message] * ("ERROR" in severity.name))

    builder = trt.Builder(logger := Logger())
    trt.init_libnvinfer_plugins(logger, "")
    for line in sys.stdin:
        errors.clear()
        signal.alarm(_MOST_SECONDS)
        fault = _try(trt, builder, logger, errors, **json.loads(line))
        signal.alarm(0)
        print(json.dumps(fault), file=answers, flush=True)


def _try(trt: Any, builder: Any, logger: Any, errors: list[str], path: str, profile: Any) -> dict[str, str]:
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        fault = parser.get_error(0)
        return {"node": fault.node_name(), "op": fault.node_operator(), "reason": fault.desc()}
    if not profile:
        return {}
    config, bounds = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if ends := profile.get(tensor.name):
            (bounds.set_shape_input if tensor.is_shape_tensor else bounds.set_shape)(tensor.name, *ends)
    config.add_optimization_profile(bounds)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)  # Unlike sm75, it takes FP32 products.
    is_built = builder.build_serialized_network(network, config) is not None
    return {} if is_built else {"node": "", "op": "", "reason": "\n".join(errors)}


if __name__ == "__main__":
    main()
