from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from pydantic import BaseModel

from calibrant_workers.pipeline import stages
from calibrant_workers.pipeline.flow import FLOW, Parallel, Stage
from tests.support.pipeline import InProcessJob
from tests.support.quantizing import pictures, residual_model, write_shards

ROUTES = [(name, route) for name, stage in FLOW.items() if isinstance(stage, Stage) for route in stage.routes]


def diagram():
    lines = []
    for name, route in ROUTES:
        arrow = f"-- {route.label} -->" if route.label else "-->"
        fan_out = f"{route.each}[[{route.each}]] --> " if route.each else ""
        lines.append(f"    {name} {arrow} {fan_out}{route.then}\n")
    return f"```mermaid\nflowchart TD\n{''.join(lines)}```\n"


def test_the_manual_draws_the_flow_as_it_is():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert diagram() in page, f"docs/architecture.md should have:\n{diagram()}"


def test_the_flow_names_every_stage_and_each_has_a_way_on():
    modules = {path.stem for path in Path(stages.__file__).parent.glob("[a-z]*.py")}
    reached = (
        {"plan"} | {route.then for _, route in ROUTES} | {route.each for _, route in ROUTES if route.each}
    )
    assert set(FLOW) == modules == reached
    assert {route.each for _, route in ROUTES} - {None} == {n for n in FLOW if isinstance(FLOW[n], Parallel)}
    last_routes = dict(ROUTES)
    assert [name for name, route in last_routes.items() if route.when] == []


@pytest.mark.parametrize("name", FLOW)
def test_a_stage_takes_and_returns_records(name):
    hints = get_type_hints(import_module(f"{stages.__name__}.{name}").run)
    assert set(hints) <= {"task", "state", "order", "return"}
    kinds = [kind for name, hint in hints.items() if name != "task" for kind in get_args(hint) or [hint]]
    assert all(issubclass(kind, BaseModel) for kind in kinds)


def test_precisions_are_searched_side_by_side_each_in_one_task(tmp_path):
    data = {split: write_shards(tmp_path / split, pictures) for split in ("data", "eval_data")}
    targets = [{"gpu": "v100", "precision": precision} for precision in ("int8", "fp16")]
    job = InProcessJob(tmp_path, model=residual_model(), quality={"min_sqnr_db": 60}, targets=targets, **data)
    seconds = job.finish()[0].provenance["seconds"]
    assert (
        " ".join(job.stages[job.stages.index("sample") :]) == "sample quantize quantize gate assemble publish"
    )
    assert " ".join(step for step, _ in groupby(job.steps)) == (
        "tune evaluate recalibrate evaluate measure fp16 sensitivity evaluate measure fp16 measure"
    )
    assert seconds.keys() == {*job.stages, *job.steps} - {"assemble", "publish"}
