"""An alias moves only where those who pull it lose nothing, unless it is forced."""

import pytest

from calibrant import ApiError
from tests.support.api import engine, publish
from tests.support.messages import lacks
from tests.support.releases import version

ALIAS = "/v1/models/net/aliases/production"


def refusal(call, *arguments, **options):
    with pytest.raises(ApiError) as raised:
        call(*arguments, **options)
    return raised.value


def batches(most):
    return {"profiles": [{"x": {"min": [1, 3], "opt": [1, 3], "max": [most, 3]}}]}


PORTABLE = {"hardware_compatibility": "ampere_plus"}
LOSSES = {
    "a GPU": ([engine("t4"), engine("l4")], [engine("t4")], "targets_dropped"),
    "a version": ([engine()], [engine(runtime_version="10.13.0")], "targets_dropped"),
    "a runtime": ([engine()], [engine(runtime="tensorrt-rtx")], "targets_dropped"),
    "later GPUs": ([engine("a10", details=PORTABLE)], [engine("a10")], "targets_dropped"),
    "shapes": ([engine(details=batches(8))], [engine(details=batches(4))], "profiles_changed"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_serving_less_takes_force_in_either_direction_and_the_history_says_so(api, loss):
    more, less, code = LOSSES[loss]
    more, less = version(api.store, engines=more), version(api.store, engines=less)
    api.client.promote("net", less)
    is_swap = loss in ("a version", "a runtime")  # Then each serves what the other lacks.
    assert api.client.promote("net", more, force=True).forced == is_swap
    for call, arguments in ((api.client.promote, ("net", less)), (api.client.rollback, ("net",))):
        error = refusal(call, *arguments)
        assert (error.status, error.code, api.client.aliases("net")["production"]) == (409, code, more)
    api.client.rollback("net", force=True)
    latest = next(iter(api.client.releases("net")))
    assert (latest.job, latest.forced, [each.code for each in latest.warnings]) == (less, True, [code])


def test_a_portable_engine_serves_the_gpus_that_had_their_own(api):
    api.client.promote("net", version(api.store, "a10", "l4"))
    assert not api.client.promote(
        "net", version(api.store, engines=[engine("a100", details=PORTABLE)])
    ).forced


def test_another_model_needs_a_comparison_with_the_present_job(api):
    first, second = version(api.store), version(api.store, model="b")
    api.client.promote("net", first)
    assert refusal(api.client.promote, "net", second).code == "quality_unproven"
    doubted = version(api.store, model="b", comparisons={first: "too few samples"})
    assert "too few samples" in refusal(api.client.promote, "net", doubted).message
    shown = version(api.store, model="b", comparisons={first: None})
    assert not api.client.promote("net", shown).forced
    stale = version(api.store, model="c", comparisons={first: None})
    assert refusal(api.client.promote, "net", stale).code == "quality_unproven"
    assert (api.client.rollback("net").forced, api.client.promote("net", stale).forced) == (False, False)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ({"preprocess": {}}, {"preprocess": {"channels": "bgr"}}, "channels"),
        ({"preprocess": {"mean": [0.5]}}, {"preprocess": {"mean": [0.5, 0.4, 0.5]}}, "mean"),
        ({"preprocess": {"mean": [0.5]}}, {"preprocess": {"mean": [0.5] * 3, "channels": "rgb"}}, None),
        ({"spec": {"preprocess": {"resize": "crop"}}}, {"preprocess": {}}, "resize"),
        ({"spec": {"preprocess": {"resize": "crop"}}}, {"preprocess": {"resize": "crop"}}, None),
        (
            {"preprocess": {}, "tokenizer_sha256": "a"},
            {"preprocess": {}, "tokenizer_sha256": "b"},
            "tokenizer",
        ),
        ({"preprocess": None}, {"preprocess": {"channels": "bgr"}}, None),
        (*({"compact_inputs": {"x": {"dtype": "uint8", "scale": [each]}}} for each in (1, 2)), "scale"),
    ],
)
def test_another_preprocessing_is_another_interface(api, old, new, changed):
    api.client.promote("net", version(api.store, known=old))
    warnings = api.client.promote("net", version(api.store, known=new), force=True).warnings
    assert [(each.code, changed in each.message) for each in warnings] == [
        ("interface_changed", True)
    ] * bool(changed)


def test_what_was_built_from_a_withdrawn_job_is_withdrawn_too(api):
    good, bad = version(api.store), version(api.store)
    child = publish(api.store, engines=[engine()], provenance={"from_job": bad}).job
    grandchild = publish(api.store, engines=[engine()], provenance={"from_job": child}).job
    api.client.promote("net", grandchild)
    assert refusal(api.client.withdraw, "net", bad).code == "job_in_use"
    api.client.promote("net", good, force=True)
    api.client.withdraw("net", bad)
    assert api.client.find_engine("net", "t4").job == good
    assert api.client.find_engine("net", "t4", job=grandchild).withdrawn
    assert refusal(api.client.rollback, "net").code == "nothing_to_roll_back"
    for error in (
        refusal(api.client.promote, "net", child, force=True),
        refusal(api.client.withdraw, "net", child, undo=True),
    ):
        assert (error.code, lacks(error.message, "withdrawn", bad)) == ("not_promotable", [])
    api.client.withdraw("net", bad, undo=True)
    assert api.client.find_engine("net", "t4").job == grandchild


def test_a_rollback_does_not_go_past_the_job_that_its_caller_named(api):
    first, second, third = (api.client.promote("net", version(api.store)).job for _ in range(3))
    api.client.withdraw("net", second)
    stale = api.http.post(f"{ALIAS}/rollback", json={"previous": third, "job": second})
    assert (stale.status_code, stale.json()["code"], api.client.aliases("net")) == (
        409,
        "alias_moved",
        {"production": third},
    )
    assert api.http.post(f"{ALIAS}/rollback", json={"previous": third, "job": first}).json()["job"] == first
