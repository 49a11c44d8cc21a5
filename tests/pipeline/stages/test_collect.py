"""What is counted, whatever the model, the device and the division of work."""

import shutil
import tracemalloc

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant_workers.inference import cpu_collector
from calibrant_workers.inference.collector import BatchTooLargeError
from calibrant_workers.inference.providers import release_collector
from calibrant_workers.pipeline.stages import collect as collect_stage
from calibrant_workers.stats.histogram import TensorStats
from calibrant_workers.stats.methods import derive_amax
from tests.support.collecting import collect
from tests.support.devices import DEVICES, needs_cuda
from tests.support.models import conv_model, normal, parse_model, write_conv_shards

WEIGHT = normal(16, 16, scale=0.2)


@pytest.fixture(autouse=True)
def _released():
    yield
    release_collector()


def write_shards(folder, *shards):
    folder.mkdir(parents=True, exist_ok=True)
    for number, arrays in enumerate(shards):
        np.savez(folder / f"{number:03d}.npz", **arrays)
    return folder


@pytest.mark.parametrize("device", DEVICES)
def test_names_order_grouping_threads_and_encoding_change_nothing(tmp_path, monkeypatch, device):
    arrays = [normal(3 + number, 16, 8, 8, seed=number) for number in range(7)]
    plain = write_shards(tmp_path / "plain", *({"x": x} for x in arrays))
    first = collect(tmp_path / "a", device, model=conv_model(), data=plain, batch_size=4)

    other = tmp_path / "other"
    other.mkdir()
    for number, x in enumerate(arrays):
        np.save(other / f"{9 - number}.npy", np.asfortranarray(x.astype(">f8")))
    monkeypatch.setattr(collect_stage, "group_shards", lambda shards, *_, **__: [shards[::2], shards[1::2]])
    second = collect(tmp_path / "b", device, threads=3, model=conv_model(), data=other, batch_size=4)

    assert second.record == first.record
    assert first.statistics["x"] == TensorStats.of(np.concatenate(arrays))
    assert [9 - int(name[-5]) for name in second.kept] == [int(name[-5]) for name in first.kept]


@pytest.mark.parametrize("device", DEVICES)
def test_shards_of_different_lengths_count_every_value_once(tmp_path, device):
    model = parse_model("g (float[N,T,16] x) => (float[N,T,16] y) { y = MatMul(x, w) }", w=WEIGHT)
    data = write_shards(tmp_path / "data", *({"x": normal(2, length, 16)} for length in (3, 7, 20)))
    collected = collect(tmp_path, device, model=model, data=data)
    assert collected.statistics["y"].count == 2 * 30 * 16
    assert collected.calibration.spans["x"].model_dump(exclude_none=True) == {
        "min": [1, 3, 16],
        "max": [2, 20, 16],
    }


@pytest.mark.parametrize("device", DEVICES)
def test_padding_never_counts_wherever_the_batch_axis_goes(tmp_path, device):
    graph = """g (float[4,4,16] x) => (float[16,16] y) {
        time_major = Transpose<perm=[1,0,2]>(x)
        folded = Reshape(time_major, shape)
        y = MatMul(folded, w)
    }"""
    x = normal(10, 4, 16)
    model = parse_model(graph, shape=np.int64([16, 16]), w=WEIGHT)
    collected = collect(tmp_path, device, model=model, data=write_shards(tmp_path / "data", {"x": x}))
    assert collected.calibration.samples == 10
    assert [collected.statistics[name] for name in ("x", "time_major", "folded")] == [TensorStats.of(x)] * 3
    assert collected.statistics["y"].count == x.size


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_values_near_the_limit_are_widened(tmp_path, device):
    graph = "g (float16[N,16] x) => (float16[N,16] y) { big = Mul(x, gain) y = MatMul(big, w) }"
    model = parse_model(graph, gain=np.float16(55_000), w=np.float16(WEIGHT / 100))
    x = np.linspace(-1, 1, 64, dtype=np.float16).reshape(4, 16)
    big = collect(tmp_path, device, model=model, data=write_shards(tmp_path / "data", {"x": x})).statistics[
        "big"
    ]
    assert (big.count, big.posinf, derive_amax(big, "max")) == (64, 0, 55_008)
    assert 50_000 < derive_amax(big, "mse") <= 55_008


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fill", [-np.inf, -3.4e38, -1e9])
def test_an_additive_mask_is_counted_and_costs_no_sample_or_shard(tmp_path, device, fill):
    graph = """g (float[N,16] x, float[N,16] mask) => (float[N,16] y) {
        scores = MatMul(x, w)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    shards = [{"x": normal(2, 16, seed=seed), "mask": np.zeros((2, 16), np.float32)} for seed in range(6)]
    shards[0]["mask"][0, 10:] = shards[1]["mask"][1] = fill
    data = write_shards(tmp_path / "data", *shards)
    collected = collect(tmp_path, device, model=parse_model(graph, w=WEIGHT), data=data)
    masked, scores = collected.statistics["masked"], collected.statistics["scores"]
    assert (collected.calibration.samples, collected.calibration.left_out) == (12, [])
    assert (masked.carries_mask, masked.neginf) == (True, 22 if np.isinf(fill) else 0)
    assert 0 < derive_amax(masked, "max") <= 1.004 * derive_amax(scores, "max")
    assert not collected.statistics["y"].carries_mask


def test_data_that_the_model_fails_on_names_the_shard_and_the_node(tmp_path):
    graph = "g (int64[N,4] ids) => (float[N,4,16] y) { rows = Gather(table, ids) y = MatMul(rows, w) }"
    model = parse_model(graph, table=normal(10, 16), w=WEIGHT)
    data = write_shards(
        tmp_path / "data", {"ids": np.int64([[1, 2, 3, 4]])}, {"ids": np.int64([[1, 2, 3, 99]])}
    )
    with pytest.raises(CalibrantError, match=r"shard data/001.npz: .*rows_node") as raised:
        collect(tmp_path, model=model, data=data)
    assert raised.value.code == "data_mismatch"


def test_memory_does_not_grow_with_the_samples(tmp_path):
    def peak(samples):
        data = write_conv_shards(tmp_path / f"data-{samples}", shards=1, samples=samples)
        tracemalloc.start()
        try:
            collect(tmp_path, model=conv_model(), data=data, batch_size=8)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(8)
    assert peak(2000) < peak(200) + 2**21  # The larger shard alone is 8 MiB, and its activations 24 more.


class TestReuse:
    def test_only_new_shards_are_collected(self, tmp_path):
        data = write_conv_shards(tmp_path / "data", shards=3)
        first = collect(tmp_path, model=conv_model(), data=data)
        again = collect(tmp_path, model=conv_model(), data=data, method="entropy", max_bad_share=0.5)
        np.savez(data / "new.npz", x=normal(8, 16, 8, 8))
        more = collect(tmp_path, model=conv_model(), data=data)
        assert [each.calibration.reused_shards for each in (first, again, more)] == [0, 3, 3]
        assert again.record == first.record
        assert more.record == collect(tmp_path / "fresh", model=conv_model(), data=data).record

    def test_a_job_with_nothing_new_does_not_load_the_model(self, tmp_path, monkeypatch):
        data = write_conv_shards(tmp_path / "data", shards=2)
        collect(tmp_path, model=conv_model(), data=data)
        monkeypatch.delattr(collect_stage, "warm_collector")
        assert collect(tmp_path, model=conv_model(), data=data).calibration.samples == 16

    @pytest.mark.parametrize(
        "change", [{"model": conv_model(seed=9)}, {"observe": "quantized"}, {"batch_size": 3}]
    )
    def test_other_weights_tensors_or_batches_reuse_nothing(self, tmp_path, change):
        spec = {"model": conv_model(), "data": write_conv_shards(tmp_path / "data", shards=2)}
        collect(tmp_path, **spec)
        assert collect(tmp_path, **spec | change).calibration.reused_shards == 0

    def test_an_overwritten_shard_is_collected_again(self, tmp_path):
        data = write_conv_shards(tmp_path / "data", shards=2)
        collect(tmp_path, model=conv_model(), data=data)
        np.savez(tmp_path / "new.npz", x=np.full((8, 16, 8, 8), 9, np.float32))
        shutil.copystat(data / "001.npz", tmp_path / "new.npz")
        shutil.copy2(tmp_path / "new.npz", data / "001.npz")  # The same name, size and time.
        again = collect(tmp_path, model=conv_model(), data=data)
        assert (again.calibration.reused_shards, again.statistics["x"].max) == (1, 9)

    def test_a_damaged_record_is_replaced(self, tmp_path):
        spec = {"model": conv_model(), "data": write_conv_shards(tmp_path / "data", shards=2)}
        first = collect(tmp_path, **spec)
        record = next(first.job.store.list("statistics/")).key
        first.job.store.write(record, first.job.store.read(record)[:-20])
        second, third = collect(tmp_path, **spec), collect(tmp_path, **spec)
        assert (second.calibration.reused_shards, third.calibration.reused_shards) == (1, 2)
        assert second.record == first.record


class TestOutOfMemory:
    @pytest.fixture
    def room_for(self, monkeypatch):
        def limit(samples):
            measure = cpu_collector.CpuCollector._measure

            def measure_within_limit(self, feeds):
                if len(feeds["x"]) > samples:
                    raise BatchTooLargeError("Failed to allocate memory")
                return measure(self, feeds)

            monkeypatch.setattr(cpu_collector.CpuCollector, "_measure", measure_within_limit)

        return limit

    def test_the_batch_is_halved_until_it_fits(self, tmp_path, room_for):
        room_for(5)
        data = write_conv_shards(tmp_path / "data", shards=3, samples=18)
        collected = collect(tmp_path, model=conv_model(), data=data, batch_size=16)
        assert collected.statistics["y"].count == 54 * 16 * 8 * 8
        assert "down to 4" in collected.warnings("batch_halved")[0]

    def test_a_sample_that_does_not_fit_is_an_error(self, tmp_path, room_for):
        room_for(0)
        with pytest.raises(CalibrantError, match="single sample") as raised:
            collect(tmp_path, model=conv_model(), data=write_conv_shards(tmp_path / "data", shards=1))
        assert raised.value.code == "out_of_memory"

    @pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_cuda)])
    def test_a_real_gpu_runs_out(self, tmp_path, device):
        from calibrant_workers.inference.cuda_collector import primary_context

        with primary_context() as gpu:
            # 64 samples take 1.6 times the memory. Each tensor has under 2**31 values, as kernels assume.
            copies, repeats = 64, gpu.total_memory() // (40 * 64 * 16 * 4)
        wide = " ".join(f"wide{n} = Add(wide{n - 1}, x)" for n in range(1, copies))
        graph = f"""g (float[N,1,16] x) => (float[N,1,16] y, float[N,R,16] wide{copies - 1}) {{
            wide0 = Expand(x, shape) {wide} y = MatMul(x, w)
        }}"""
        model = parse_model(graph, shape=np.int64([1, repeats, 16]), w=WEIGHT)
        data = write_shards(tmp_path / "data", {"x": normal(64, 1, 16)})
        collected = collect(tmp_path, device, model=model, data=data, batch_size=64)
        assert collected.statistics["wide9"].count == 64 * repeats * 16
        assert "halved" in collected.warnings("batch_halved")[0]
