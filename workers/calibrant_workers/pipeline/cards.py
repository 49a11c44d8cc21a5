"""Which cards a classic plan is for. NVIDIA supports it on one model of GPU, unless it is built for more."""

from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.machine import Machine
from calibrant.hardware.targets import FIRST_SHARED_PLANS, version_numbers
from calibrant.record import Problem
from calibrant.spec.build import BuilderOptions
from calibrant.spec.engines import EngineRequest


def widened(options: BuilderOptions, request: EngineRequest, machine: Machine) -> BuilderOptions:
    """Ask for a plan that serves the whole compute capability, where that is needed and possible."""
    if _serves(options, request, machine) or version_numbers(machine.tensorrt or "") < FIRST_SHARED_PLANS:
        return options
    return options.model_copy(update={"hardware_compatibility": "same_compute_capability"})


def card_by_card(options: BuilderOptions, request: EngineRequest, machine: Machine) -> list[EngineRequest]:
    """A request for each card, where one plan cannot serve them all. A family goes with the first."""
    names: dict[str, list[str]] = {}
    cards = [card for card in map(card_of, request.gpus) if card]
    if _serves(options, request, machine) or len({*cards}) < 2:
        return []
    for name in request.gpus:
        names.setdefault(card_of(name) or cards[0], []).append(name)
    return [
        request.replace(
            gpu=first, also_for=others, card=card, folder=request.folder + f"-{card}" * (card != cards[0])
        )
        for card, (first, *others) in names.items()
    ]


def other_card_warnings(options: BuilderOptions, request: EngineRequest, machine: Machine) -> list[Problem]:
    if _serves(options, request, machine) or not machine.gpu:
        return []
    first = ".".join(map(str, FIRST_SHARED_PLANS))
    message = (
        f"the engine for {request.gpu} was built on a {machine.gpu.name}, and NVIDIA supports it on that "
        f"model only; for other cards, build on them, or with TensorRT {first} or later"
    )
    return [Problem(code="built_on_other_card", message=message)]


def _serves(options: BuilderOptions, request: EngineRequest, machine: Machine) -> bool:
    if request.runtime != "tensorrt" or options.hardware_compatibility:
        return True
    own = machine.gpu and card_of(machine.gpu.name)
    return bool(own) and all(card_of(name) == own for name in request.gpus)
