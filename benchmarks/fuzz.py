"""Feed spoilt inputs to the parsers that we wrote, under caps on memory and processor time.

    python -m benchmarks.fuzz [--inputs 10000] [--first 0] [--only tar]

Each input has to give a result or one of our errors. It is made from its parser's name and its number alone,
so `--only tar --first 123 --inputs 1` repeats a finding. The exit status is 1 if there is any.
"""

import argparse
import signal
import sys
import traceback
import warnings
from collections import Counter

from benchmarks.timing import print_table
from calibrant.errors import CalibrantError
from calibrant_workers.graph.memory import memory_cap
from calibrant_workers.shards import limits
from tests.support.fuzzing.mutations import Spoiler
from tests.support.fuzzing.targets import TARGETS

MEMORY_BYTES = 256 << 20
CPU_SECONDS = 5
# Scaled down with the cap, so that what the limits let through fits under it.
LIMITS = {"MAX_HELD_BYTES": 16 << 20, "MAX_UNPACKED_BYTES": 64 << 20}


class OutOfTime(BaseException):
    """No parser catches it."""


def stop(*_):
    raise OutOfTime


def try_input(use, content):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with memory_cap(MEMORY_BYTES):
            use(content)
    except CalibrantError as error:
        error.problem.model_dump_json()  # It has to reach the user.
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "read"


def fuzz(name, numbers):
    """Count the outcomes, and print the first finding of each kind and place."""
    (make, use), outcomes, seen = TARGETS[name], Counter(), set()
    for number in numbers:
        content = make(Spoiler(f"{name} {number}"))
        try:
            outcomes[try_input(use, content)] += 1
        except (Exception, OutOfTime) as error:
            outcomes["findings"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "calibrant" in frame.filename] or frames
            place = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}"
            if place not in seen:
                seen.add(place)
                print(f"{name} {number}: {place}: {str(error)[:300]!a}", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=10_000, help="for each parser")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", action="append", choices=TARGETS)
    args = parser.parse_args()
    signal.signal(signal.SIGPROF, stop)
    warnings.simplefilter("ignore")
    for module in [module for name, module in sys.modules.items() if name.startswith(limits.__package__)]:
        vars(module).update({name: value for name, value in LIMITS.items() if hasattr(module, name)})
    found = {name: fuzz(name, range(args.first, args.first + args.inputs)) for name in args.only or TARGETS}
    columns = ["read", "refused", "findings"]
    print_table(
        ["parser", *columns], [[name, *(str(each[c]) for c in columns)] for name, each in found.items()]
    )
    return int(any(each["findings"] for each in found.values()))


if __name__ == "__main__":
    sys.exit(main())
