import numpy as np
import onnx_ir as ir
import pytest

from calibrant.system.settings import Settings
from calibrant_workers.arrays import on_host
from calibrant_workers.inference.device_arrays import array_library
from calibrant_workers.quantization.algorithms.block_tuning import BlockTuner
from calibrant_workers.quantization.algorithms.gptq import Gptq
from calibrant_workers.quantization.algorithms.observations import Channels, Moments, covariance_bytes
from calibrant_workers.quantization.algorithms.tuning import Unit
from calibrant_workers.quantization.blocks import block_steps, in_blocks
from calibrant_workers.quantization.grids import FORMATS, FP8, INT8, storable
from calibrant_workers.quantization.layers import find_layers
from calibrant_workers.quantization.matrices import as_matrix, from_matrix, input_rows
from tests.support.devices import DEVICES
from tests.support.models import normal, parse_model, run_model
from tests.support.quantizing import normalized


@pytest.fixture(params=DEVICES)
def xp(request):
    with array_library(Settings(device=request.param)) as library:
        assert library.__name__ == {"cpu": "numpy", "cuda": "cupy"}[request.param]
        yield library


def one_layer(node, x_shape, w_shape):
    dims, weight = ",".join(map(str, x_shape)), normal(*w_shape)
    result = ",".join("ABCDE"[: len(x_shape)])
    proto = parse_model(f"g (float[{dims}] x) => (float[{result}] y) {{ y = {node}(x, w) }}", w=weight)
    model = normalized(proto)
    return proto, find_layers(model)[0], model.graph[0], weight


@pytest.mark.parametrize(
    ("node", "x_shape", "w_shape"),
    [
        ("Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>", (2, 4, 7, 9), (6, 2, 3, 2)),
        ('Conv<auto_pad="SAME_UPPER">', (2, 3, 9), (5, 3, 4)),
        ("Conv<group=3>", (1, 3, 4, 5, 6), (3, 1, 2, 2, 3)),
        ("Gemm<transA=1, transB=1>", (5, 3), (4, 5)),
        ("MatMul", (2, 3, 5), (5, 4)),
    ],
)
def test_a_layer_is_its_rows_times_its_matrix(xp, node, x_shape, w_shape):
    proto, layer, ir_node, weight = one_layer(node, x_shape, w_shape)
    x = normal(*x_shape, seed=1)
    rows = on_host(input_rows(layer, ir_node, xp.asarray(x), 10**6, np.random.default_rng(0)))
    product = np.einsum("grk,gok->rgo", rows, as_matrix(layer, weight))
    expected = np.moveaxis(run_model(proto, x=x)[0], 1 if layer.op == "Conv" else -1, -1)
    np.testing.assert_allclose(product.ravel(), expected.ravel(), atol=1e-4)
    np.testing.assert_array_equal(from_matrix(layer, as_matrix(layer, weight)), weight)


def test_moments_equal_numpys_far_from_zero_and_skip_rows_that_are_not_finite(xp):
    moments, rows = Moments(one_layer("MatMul", (1, 1201), (1201, 4))[1], xp), normal(900, 1201) + 1000
    for batch in np.split(rows, 3):
        moments.add(xp.asarray(np.vstack([batch, np.full((1, 1201), np.nan, np.float32)])[None]))
    np.testing.assert_allclose(moments.mean[0], rows.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(moments.variances[0], rows.var(0, dtype=float), rtol=1e-4)
    bands = moments.take_covariances()
    assert [band for band, _ in bands] == [slice(0, 600), slice(600, 1201)]
    for band, covariance in bands:
        np.testing.assert_allclose(on_host(covariance)[0], np.cov(rows.T[band], bias=True), atol=1e-4)


def test_the_covariances_of_a_wide_layer_grow_only_with_its_width():
    assert covariance_bytes(one_layer("Conv", (1, 48, 128), (16, 48, 128))[1]) == 4 * 8 * 768**2
    assert covariance_bytes(one_layer("MatMul", (1, 23040), (23040, 2))[1]) == 4 * 20 * 1152**2


def test_channel_extremes_are_exact_and_rows_come_from_every_batch(xp):
    channels, values = Channels(3, 1, xp), normal(40, 3, 50)
    for batch in np.split(values, 4):
        channels.add(xp.asarray(np.concatenate([batch, np.full((1, 3, 50), np.inf, np.float32)])))
    np.testing.assert_array_equal(channels.extremes, [values.min((0, 2)), values.max((0, 2))])
    places = {(*row,): place for place, row in enumerate(values.swapaxes(1, 2).reshape(-1, 3))}
    drawn = {places[*row] for row in on_host(channels.rows)}
    assert len(drawn) == 512
    assert np.bincount([place // 500 for place in drawn]).tolist() == pytest.approx([128] * 4, abs=30)


@pytest.mark.parametrize("grid", [INT8, FP8], ids=lambda grid: grid.name)
@pytest.mark.parametrize("k", [150, 1201])
def test_compensated_rounding_halves_the_error_on_new_correlated_inputs(xp, grid, k):
    _, layer, _, weight = one_layer("MatMul", (1, k), (k, 20))
    mixing, divisors = normal(15, k, seed=1), np.exp(normal(1, k, seed=2, scale=0.3))
    seen, new = (normal(4000, 15, seed=s) @ mixing + normal(4000, k, seed=s + 1, scale=0.3) for s in (3, 5))
    moments = Moments(layer, xp)
    moments.add(xp.asarray(seen[None]))
    matrix = as_matrix(layer, weight)
    steps = np.abs(matrix * divisors).max(2) / grid.limit

    def error(codes):
        return np.square(new @ (matrix - codes * steps[..., None] / divisors)[0].T).mean()

    codes = Gptq(moments).round(xp.asarray(matrix), steps, divisors, grid).astype(np.float32)
    np.testing.assert_array_equal(grid.snap(codes), codes)
    assert error(codes) < error(grid.snap(matrix * divisors / steps[..., None])) / 4


@pytest.mark.parametrize("grid", [INT8, FP8], ids=lambda grid: grid.name)
def test_rounding_by_blocks_gives_the_codes_of_the_papers_algorithm(xp, grid):
    _, layer, _, weight = one_layer("Conv<group=2>", (1, 200, 3), (10, 100, 3))
    seen = normal(2, 3000, 40, seed=1) @ normal(2, 40, 300, seed=2) + normal(2, 3000, 300, seed=3)
    moments, matrix = Moments(layer, xp), as_matrix(layer, weight)
    moments.add(xp.asarray(seen))
    steps, order = np.abs(matrix).max(2) / grid.limit, np.argsort(-seen.var(1).sum(0))
    codes = Gptq(moments).round(xp.asarray(matrix), steps, np.ones((2, 300), np.float32), grid)

    expected = (matrix / steps[..., None]).astype(float)[..., order]
    for left, rows in zip(expected, seen[..., order], strict=True):
        hessian = np.cov(rows.T, bias=True)
        hessian += np.diag(np.diag(hessian) * (0.01 + 0.25 * 300 / 3000) + 1e-4 * np.diag(hessian).mean())
        upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
        for k in range(300):
            left[:, k:] -= np.outer(left[:, k] - grid.snap(left[:, k]), upper[k, k:] / upper[k, k])
    # One value that lies half way between two codes changes some of those after it in its row.
    assert np.isclose(codes.astype(float)[..., order], expected).all(2).mean() >= 0.8


def test_weights_in_blocks_make_up_for_their_inputs_mean_and_correlation(xp):
    _, layer, node, weight = one_layer("MatMul", (1, 150), (150, 20))
    seen, new = (
        normal(4000, 15, seed=s) @ normal(15, 150) + normal(4000, 150, seed=s + 1) + 30 for s in (3, 5)
    )
    tuner = BlockTuner(Unit([layer]), {layer.name: node}, form := FORMATS["int4"], 4000, xp)
    tuner.add({"x": xp.asarray(seen)})
    codes, clipping, _ = tuner.fit(shrink_only=False)[1][layer]
    steps = block_steps(blocks := in_blocks(weight.T, 64), form)[..., None]

    def error(restored):
        return np.square(new @ (restored - blocks).reshape(20, -1)[:, :150].T).mean()

    assert (codes.min(), codes.max()) == (-8, 7)
    assert (
        error(in_blocks(codes, 64) * steps * clipping[..., None]) < error(np.rint(blocks / steps) * steps) / 5
    )


def test_a_constant_channel_does_not_cost_the_other_groups_their_compensation():
    layer = one_layer("Conv<group=40>", (1, 40, 9), (40, 1, 9))[1]
    seen = np.broadcast_to(normal(40, 1, 1), (40, 700, 9)).copy()
    seen[0] = normal(700, 1, seed=1) + normal(700, 9, seed=2, scale=0.1)
    moments = Moments(layer)
    moments.add(seen)
    assert np.median(Gptq(moments).residuals[0]) < 0.1


def test_scales_are_floored_and_capped_in_the_type_they_are_stored_in():
    exact = np.array([0, 1e-44, 1e-9, 0.1, 1e6, 1e39])
    assert storable(exact, ir.DataType.FLOAT16).tolist() == [2**-24] * 3 + [0.10003662109375, 65504, 65504]
    single = storable(exact, ir.DataType.FLOAT)
    assert (single[0], single[-1]) == (2**-126, np.finfo(np.float32).max)
