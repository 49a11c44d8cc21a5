"""Print the API of the bindings module that is named as JSON. It runs in a process of its own."""

import importlib
import json
import re
import sys


def signatures(function):
    """pybind11 starts a docstring with each overload's signature."""
    found = []
    for parameters, result in re.findall(r"^(?:\d+\. )?\w*\((.*)\) -> (.+)$", function.__doc__ or "", re.M):
        parameters = re.sub(r" = <[^>]*>", " = ...", parameters)
        found.append(
            {
                "parameters": [
                    {"name": name, "type": kind, "optional": bool(default)}
                    for name, kind, default in re.findall(r"(\w+): (.+?)( = .+?)?(?=, \w+: |$)", parameters)
                ],
                "result": result,
            }
        )
    return found


def describe(thing):
    if hasattr(thing, "__members__"):
        return {"enum": {name: int(member) for name, member in thing.__members__.items()}}
    if isinstance(thing, property):
        return {"get": signatures(thing.fget), "set": signatures(thing.fset) if thing.fset else []}
    if isinstance(thing, type):
        names = [name for name in dir(thing) if not name.startswith("_") or name == "__init__"]
        return {"members": {name: describe(getattr(thing, name)) for name in names}, "doc": thing.__doc__}
    return {"call": signatures(thing)} if callable(thing) else {}


trt = importlib.import_module(sys.argv[1])
members = {name: describe(getattr(trt, name)) for name in dir(trt) if not name.startswith("_")}
print(json.dumps({"version": trt.__version__, "members": members}))
