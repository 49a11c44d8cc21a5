"""What one shard may ask of a worker."""

import math

from calibrant_workers.shards.errors import MisfitError

MAX_UNPACKED_BYTES = 64 << 30  # Of one compressed shard. An uncompressed one may have any size.
MAX_HELD_BYTES = 2 << 30  # Of what has to be in memory at once: a sample, or one entry of an archive.
MAX_SAMPLE_BYTES = 512 << 20  # Of several files in an archive that are one sample.
MAX_PICTURE_PIXELS = 80_000_000


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        taken = math.ceil(size * 10 / 2**30) / 10
        message = f"{what} takes {taken:,.1f} GiB, over the limit of {limit / 2**30:g} GiB; split it up"
        raise MisfitError(message, "shard_too_large")
