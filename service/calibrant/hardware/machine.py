"""What a worker's machine has, and so which engines it can build."""

import json
import subprocess
import sys

from calibrant.errors import CalibrantError
from calibrant.hardware import cuda_driver
from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.targets import Runtime, build_queue, incompatibility, old_driver, version_numbers
from calibrant.record import Record


class Gpu(Record):
    name: str
    capability: int
    memory_mib: int
    cuda_version: str  # The newest CUDA that the driver supports.


def find_gpus() -> list[Gpu]:
    """Those that CUDA offers here. TensorRT takes the first."""
    if cuda_driver.load_driver() is None:
        return []
    try:
        found = subprocess.check_output([sys.executable, "-IS", cuda_driver.__file__], timeout=120)
    except subprocess.SubprocessError:
        raise CalibrantError(
            "no_gpu", "the GPU driver crashed, or took two minutes; check nvidia-smi"
        ) from None
    return [Gpu(**each) for each in json.loads(found)]


class Machine(Record):
    os: str
    architecture: str
    gpu: Gpu | None = None
    like_gpus: list[int] | None = None  # The numbers of that GPU and of the others of its kind.
    tensorrt: str | None = None
    tensorrt_cuda: str | None = None  # The CUDA that its wheel is built for.
    tensorrt_rtx: str | None = None
    tensorrt_error: str | None = None  # Why an installed TensorRT did not load.

    @property
    def refusal(self) -> str | None:
        """Why the classic TensorRT installed here can never work with this GPU."""
        if not self.gpu:
            return None
        if stale := old_driver("TensorRT", self.tensorrt_cuda, self.gpu.cuda_version):
            return stale
        if not self.tensorrt:
            return self.tensorrt_error
        if self.os != "linux":
            return "classic TensorRT builders run only on Linux"
        return incompatibility("tensorrt", self.gpu.capability, self.tensorrt)

    @property
    def default_runtime(self) -> Runtime:
        return "tensorrt" if self.gpu and self.tensorrt and not self.refusal else "tensorrt-rtx"

    @property
    def queues(self) -> list[str]:
        """The build queues that this machine can serve: for each part of its version, and for its card."""
        queues = []
        if self.tensorrt_rtx:
            queues += [build_queue("tensorrt-rtx", 0, pin) for pin in _pins(self.tensorrt_rtx)]
        if self.gpu and self.tensorrt and not self.refusal:
            queues += [
                build_queue("tensorrt", self.gpu.capability, pin, card)
                for card in dict.fromkeys([None, card_of(self.gpu.name)])
                for pin in _pins(self.tensorrt)
            ]
        return queues

    def queues_under(self, name: str) -> list[str]:
        """Expand a name such as `build` or `build.tensorrt.sm75`; refuse one that cannot be served here."""
        queues = [queue for queue in self.queues if f"{queue}.".startswith(f"{name}.")]
        if not queues:
            reason = self.refusal or f"it has {self.describe()}"
            raise CalibrantError("unusable_worker", f'this machine cannot serve the queue "{name}": {reason}')
        return queues

    def check(self) -> None:
        """Refuse an impossible pair of GPU and TensorRT, which would otherwise fail at the first build."""
        if self.gpu and self.refusal:
            raise CalibrantError(
                "unusable_worker", f"this worker cannot build on its {self.gpu.name}: {self.refusal}"
            )

    def describe(self) -> str:
        return ", ".join(
            [
                f"{self.gpu.name} (sm{self.gpu.capability})" if self.gpu else "no GPU",
                f"TensorRT {self.tensorrt}" if self.tensorrt else "no usable classic TensorRT",
                f"TensorRT-RTX {self.tensorrt_rtx}" if self.tensorrt_rtx else "no TensorRT-RTX",
                f"{self.os} {self.architecture}",
            ]
        )


def _pins(version: str) -> list[str | None]:
    numbers = [str(number) for number in version_numbers(version)]
    return [".".join(numbers[:length]) or None for length in range(len(numbers) + 1)]
