import hashlib
import io
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant.sources import ranged_file
from calibrant.sources.ranged_file import RangedFile

CONTENT = random.Random(0).randbytes(1 << 22)
AHEAD = 1 << 18


@pytest.fixture(autouse=True, scope="module")
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PART_BYTES", "AHEAD_BYTES", "_LEAST_BYTES"):
            patch.setattr(ranged_file, name, getattr(ranged_file, name) >> 8)
        yield


class Remote(RangedFile):
    def __init__(self, size=None, **options):
        super().__init__(self.fetch, len(CONTENT[:size]), **options)
        self.asked = []

    def fetch(self, start, stop):
        self.asked.append(stop - start)
        return CONTENT[start:stop]


@given(
    st.sampled_from([0, 1, AHEAD, AHEAD + 1, len(CONTENT)]),
    st.lists(st.tuples(st.integers(-600, 600) | st.integers(-(2**22), 2**22), st.integers(0, 2**19))),
)
def test_it_reads_and_hashes_as_a_local_file_does(size, steps):
    local, remote = io.BytesIO(CONTENT[:size]), Remote(size, hashed=True)
    with io.BufferedReader(remote, 64) as file:
        for jump, count in steps:
            remote.expect(jump, jump + count)
            file.seek(local.seek(max(local.tell() + jump, 0)))
            assert file.read(count) == local.read(count)
        assert remote.sha256() == hashlib.sha256(CONTENT[:size]).hexdigest()


@pytest.mark.parametrize("places", [1, 2, 16, 64])
def test_places_read_in_turn_are_fetched_once_in_bounded_memory(places):
    length = len(CONTENT) // places
    with io.BufferedReader(remote := Remote(), 64) as file:
        tracemalloc.start()
        try:
            for offset in range(0, length, 1024):
                for start in range(offset, len(CONTENT), length):
                    file.seek(start)
                    assert file.read(1024) == CONTENT[start : start + 1024]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sum(remote.asked) < 1.2 * len(CONTENT)
    assert peak < len(CONTENT) / 3


def test_a_read_in_order_is_hashed_on_the_way_and_takes_few_requests():
    with io.BufferedReader(remote := Remote(hashed=True), 64) as file:
        while file.read(1000):
            pass
        assert remote.sha256() == hashlib.sha256(CONTENT).hexdigest()
    assert sum(remote.asked) == len(CONTENT)
    assert len(remote.asked) < 1.5 * len(CONTENT) / ranged_file.PART_BYTES


def test_jumping_about_fetches_little_in_vain():
    with io.BufferedReader(remote := Remote(), 64) as file:
        for start in random.Random(0).sample(range(0, len(CONTENT), 4096), 1024):
            file.seek(start)
            file.read(4096)
    assert sum(remote.asked) < 2.1 * len(CONTENT)
