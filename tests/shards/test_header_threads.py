import ast
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from calibrant_workers.shards.formats.npy import read_header


def test_threads_parse_headers_one_at_a_time(monkeypatch):
    np.save(saved := io.BytesIO(), np.zeros((2, 3)))
    content, parse, inside, counts = saved.getvalue(), ast.literal_eval, [], []

    def slowly(text):
        inside.append(text)
        time.sleep(0.01)
        counts.append(len(inside))
        return parse(inside.pop())

    monkeypatch.setattr(ast, "literal_eval", slowly)
    with ThreadPoolExecutor(4) as pool:
        shapes = set(pool.map(lambda _: read_header(io.BytesIO(content), len(content)).shape, range(8)))
    assert (shapes, counts) == ({(2, 3)}, [1] * 8)
