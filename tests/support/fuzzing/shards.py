"""Shards for a model that takes x[N, T], built layer by layer, so that checksums do not hide the faults."""

import base64
import bz2
import functools
import gzip
import io
import json
import lzma
import math
import tarfile
import zipfile

from tests.support.fuzzing.mutations import EXTREMES

BOMB_BYTES = 320 << 20  # More than the cap on memory.
_TYPES = [
    ">f8",
    "<f2",
    "<i8",
    "|b1",
    "|O",
    "|V0",
    "<U0",
    "|S3",
    "<c8",
    "<M8[s]",
    "(2,)f4",
    "|V2000000000",
    [],
]
_METHODS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def _shape(spoiler, *usual):
    sizes = spoiler.sometimes(usual, (), usual[1:], (*usual, 1), (2, *usual), (usual[0], 1, *usual[1:]))
    return tuple(spoiler.sometimes(size, 0, 0, 1, spoiler.choice(EXTREMES)) for size in sizes)


def npy(spoiler, shape=(3, 4)):
    shape, kind = _shape(spoiler, *shape), spoiler.sometimes("<f4", *_TYPES, [("a", "<f4"), ("b", "|O")])
    header = {"descr": kind, "fortran_order": spoiler.random() < 0.2, "shape": shape}
    text, major = spoiler.spoilt(repr(header).encode(), 0.1), spoiler.sometimes(1, 2, 3)
    width = 2 if major == 1 else 4
    length = (spoiler.sometimes(len(text), len(text), *EXTREMES) % 256**width).to_bytes(width, "little")
    values = spoiler.randbytes(min(abs(math.prod(shape)), 99) * (8 if kind in (">f8", "<i8") else 4))
    return spoiler.spoilt(b"\x93NUMPY" + bytes([major, 0]) + length + text + values, 0.1)


@functools.cache
def _zip_bomb(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=1) as archive:
        archive.writestr("x.npy", b"")
        with archive.open("0.npy", "w") as member:
            for _ in range(BOMB_BYTES >> 20):
                member.write(bytes(1 << 20))
    return file.getvalue()


def _zip(spoiler, files):
    if spoiler.random() < 0.01:  # It claims to be small.
        bomb = _zip_bomb(spoiler.choice(_METHODS[:2]))
        at = bomb.rindex(b"PK\1\2") + 24
        return bomb[:at] + (100).to_bytes(4, "little") + bomb[at + 4 :]
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, spoiler.choice([0, 0, 0, 8, *_METHODS]))
            member = archive.getinfo(name)
            for field in ("file_size", "compress_size", "header_offset", "flag_bits"):
                if spoiler.random() < 0.02:
                    setattr(member, field, spoiler.choice(EXTREMES) % 2 ** (16 if "bits" in field else 64))
    return spoiler.spoilt(file.getvalue())


def npz(spoiler):
    return _zip(
        spoiler, {spoiler.sometimes("x.npy", "arr_0.npy", "x"): npy(spoiler), "label.npy": npy(spoiler, [3])}
    )


def safetensors(spoiler):
    shape = _shape(spoiler, 3, 4)
    kind = spoiler.sometimes("F32", "I32", "BF16", "BOOL", "F8_E4M3")
    entry = {"dtype": kind, "shape": list(shape), "data_offsets": [0, 4 * math.prod(shape)]}
    header = {"x": entry, "label": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}, "__metadata__": {}}
    text = spoiler.spoilt(json.dumps(spoiler.spoilt_json(header)).encode(), 0.1)
    return spoiler.spoilt(len(text).to_bytes(8, "little") + text + spoiler.randbytes(96))


def polygraphy(spoiler):
    arrays = (spoiler.sometimes(npy, npz)(spoiler) for _ in range(2))
    batches = [{"x": {"array": base64.b64encode(array).decode()}} for array in arrays]
    text = json.dumps(spoiler.spoilt_json(batches))
    return spoiler.spoilt(text.encode(spoiler.sometimes("utf-8", "utf-8-sig", "utf-16", "utf-32-be")))


def _samples(spoiler):
    files = {}
    for stem in "01":
        name = spoiler.sometimes(stem, "a/../..", "0.x", "0.1.2", "é" * 200, ".", "labels")
        files |= spoiler.sometimes({f"{name}.npy": npy(spoiler, [4])}, {f"{name}.npz": npz(spoiler)})
        files[f"{name}.cls"] = spoiler.spoilt(b"7\n")
    return files


def zip_archive(spoiler):
    return _zip(spoiler, _samples(spoiler))


@functools.cache
def _packed_zeros():
    return gzip.compress(bytes(1 << 20), mtime=0) * (BOMB_BYTES >> 20)


def tar(spoiler):
    blocks = []
    for name, content in _samples(spoiler).items():
        member = tarfile.TarInfo(name)
        member.size = spoiler.sometimes(len(content), *[len(content)] * 9, -512, -1024, BOMB_BYTES, 2**70)
        member.type = spoiler.sometimes(b"0", *(bytes([kind]) for kind in b"00001257xgLKS"))
        key = spoiler.choice(["size", "path", "hdrcharset", "GNU.sparse.map", "GNU.sparse.size", "mtime"])
        value = spoiler.choice([str(spoiler.choice(EXTREMES)), "0,9" + "9" * 9, "9" * 100_000, "BINARY"])
        member.pax_headers = spoiler.sometimes(
            {}, {key: value}, {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
        )
        header = member.tobuf(tarfile.PAX_FORMAT if member.pax_headers else tarfile.GNU_FORMAT)
        blocks.append(header + content + bytes(-len(content) % 512))
    plain = spoiler.spoilt(b"".join(blocks) + bytes(1024), 0.15)
    packed = gzip.compress(plain, 1, mtime=0)
    others = [packed + _packed_zeros(), bz2.compress(plain, 1), lzma.compress(plain, preset=0)]
    return spoiler.spoilt(spoiler.choice([plain, plain, packed, spoiler.choice(others)]), 0.15)
