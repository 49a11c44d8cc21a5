"""Reading shards from MinIO as a worker does, against plain downloads of the same objects to files.

    python -m benchmarks.s3_read [--repeats 5]

MinIO runs on this machine, so all of them compete with it for the same cores.
"""

import argparse
import http.client
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.timing import median_seconds, print_table
from calibrant.sources.reader import SourceFile, Sources
from calibrant.store import open_store
from calibrant.system.settings import Settings
from tests.support.servers import MinioServer

MIB = 1 << 20
SETS = [(2, 256 * MIB), (24, 18 * MIB), (200, MIB // 4)]  # A shard of 32 ImageNet pictures is 18 MiB.
THREADS = 8
FETCHED_AHEAD = 2


def compare(store, client, scratch, objects, repeats):
    def each(fetch, threads):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fetch, objects))

    def plain(info):
        link = urlsplit(links[info.key])
        connection = http.client.HTTPConnection(link.netloc)
        connection.request("GET", f"{link.path}?{link.query}")
        with tempfile.TemporaryFile(dir=scratch) as file:
            shutil.copyfileobj(connection.getresponse(), file, MIB)
            assert file.tell() == info.size
        connection.close()

    def managed(info):
        path = scratch / info.key.replace("/", "-")
        client.download_file(store.bucket, info.key, str(path))
        path.unlink()

    def read_through(file, info):
        buffer = bytearray(min(MIB, info.size))
        while file.readinto(buffer):
            pass
        assert file.tell() == info.size

    def copied(info):
        with store.local_copy(info.key, scratch, info.version) as path, path.open("rb") as file:
            read_through(file, info)

    def streamed(info):
        source = SourceFile(uri=f"store://{info.key}", name=info.key, size=info.size, version=info.version)
        with Sources(store, settings).open(source, scratch) as file:
            read_through(file, info)

    settings = Settings()
    links = {info.key: store.download_link(info.key, "shard") for info in objects}
    variants = {
        f"plain HTTP, {THREADS} objects at once": lambda: each(plain, THREADS),
        f"boto3 download_file, {THREADS} at once": lambda: each(managed, THREADS),
        f"Calibrant, copied and read, {FETCHED_AHEAD} at once": lambda: each(copied, FETCHED_AHEAD),
        f"Calibrant, streamed, {FETCHED_AHEAD} at once": lambda: each(streamed, FETCHED_AHEAD),
    }
    return median_seconds(variants, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder, MinioServer(Path(folder, "minio")) as minio:
        os.environ |= minio.environment
        store = open_store(f"s3://{minio.new_bucket()}")
        for count, size in SETS:
            source = Path(folder, "source")
            source.write_bytes(os.urandom(size))
            for number in range(count):
                store.write(f"{size}/{number}", source)
            taken = compare(store, minio.client(), Path(folder), list(store.list(f"{size}/")), args.repeats)
            floor = next(iter(taken.values()))
            rows += [
                [
                    f"{count} x {size / MIB:g} MiB",
                    name,
                    f"{count * size / MIB / time:,.0f}",
                    f"{time / floor:.2f}",
                ]
                for name, time in taken.items()
            ]
    print(f"{os.cpu_count()} cores, the median of {args.repeats} runs")
    print_table(["objects", "reader", "MiB/s", "time against plain"], rows)


if __name__ == "__main__":
    main()
