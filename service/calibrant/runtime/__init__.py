"""Running engines, on a deployer's GPU or a worker's. It needs calibrant[runtime] and a TensorRT."""

from calibrant.runtime.engine import Engine

__all__ = ["Engine"]
