import pytest

from calibrant.errors import CalibrantError
from calibrant.sources.reader import Sources
from calibrant.spec.uris import check_allowed
from calibrant.store import open_store
from calibrant.store.local_files import find_files
from calibrant.system.settings import Settings

FILES = [
    "calib/0.npz",
    "calib/1.npz",
    "calib/deep/2.npz",
    "calib/notes.txt",
    "calib/.DS_Store",
    "calib/._0.npz",
    "calib/__MACOSX/0.npz",
    "calib-old/0.npz",
    "set [1]/a[0].npz",
]


@pytest.fixture(params=["local", "store", "s3"])
def place(request, tmp_path):
    """Sources, and the address under which FILES lie."""
    url = f"s3://{request.getfixturevalue('bucket')}" if request.param == "s3" else str(tmp_path)
    store = open_store(url)
    for name in FILES:
        store.write(name, name.encode())
    settings = Settings(store_url=url, allow_local_paths=request.param == "local", max_shards=5)
    return Sources(store, settings), "store://" if request.param == "store" else f"{url}/"


def test_files_folders_and_globs_mean_the_same_everywhere(place):
    sources, root = place
    everything = FILES[:4]
    for locations, expected in [
        (["calib"], everything),
        (["calib/"], everything),
        (["calib/*.npz"], everything[:2]),
        (["calib/**/*.npz"], everything[:3]),
        (["calib/d*"], ["calib/deep/2.npz"]),
        (["cal*/0.npz"], ["calib-old/0.npz", "calib/0.npz"]),
        (["calib/1.npz", "calib/?.npz"], everything[:2]),
        (["set [1]"], FILES[-1:]),
        (["set [1]/a[0].npz"], FILES[-1:]),
    ]:
        found = sources.expand([root + location for location in locations])
        assert [source.uri for source in found] == [root + name for name in expected], locations
    assert [source.name for source in sources.expand([root + "calib"])] == everything


def test_a_file_at_the_top_of_a_store_has_others_beside_it(place, tmp_path):
    sources, root = place
    open_store(root.replace("store://", str(tmp_path))).write("model.onnx", b"")
    assert sources.beside(sources.pin(f"{root}model.onnx"), "calib/0.npz").uri == f"{root}calib/0.npz"


def test_many_double_stars_do_not_stall_the_planner(tmp_path):
    store = open_store(tmp_path)
    for name in ("0.npz", "notes.txt"):
        store.write("deep/" * 30 + name, b"")
    (found,) = Sources(store, Settings()).expand(["store://" + "**/" * 30 + "*.npz"])
    assert found.uri.endswith("deep/0.npz")


def test_reading_and_its_refusals(place, tmp_path):
    sources, root = place
    first = sources.pin(root + "calib/0.npz")
    with sources.local_copy(sources.beside(first, ".\\deep/2.npz"), tmp_path) as path:
        assert path.read_bytes() == b"calib/deep/2.npz"
    for action, code in [
        (lambda: sources.pin(root + "absent.onnx"), "not_found"),
        (lambda: sources.pin(root + "calib"), "not_found"),
        (lambda: sources.expand([root + "calib/*.png"]), "no_data"),
        (lambda: sources.expand([root + "calib", root + "calib-old", root + "set [1]"]), "too_many_shards"),
        (lambda: sources.beside(first, "../calib-old/0.npz"), "invalid_path"),
        (lambda: sources.beside(first, "/etc/hostname"), "invalid_path"),
    ]:
        with pytest.raises(CalibrantError) as caught:
            action()
        assert caught.value.code == code


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "blob").write_bytes(b"x")
    (tmp_path / "calib").mkdir()
    (tmp_path / "calib/0.npz").symlink_to(tmp_path / "blob")
    (tmp_path / "calib/again").symlink_to(tmp_path / "calib")
    sources = Sources(open_store(tmp_path / "store"), Settings(allow_local_paths=True))
    assert [source.name for source in sources.expand([str(tmp_path / "calib")])] == ["calib/0.npz"]


@pytest.mark.parametrize(
    ("allowed", "uri", "is_allowed"),
    [
        ([], "s3://own/elsewhere/model.onnx", True),
        ([], "s3://own/calib//0.npz", True),
        ([], "s3://own-other/model.onnx", False),
        ([], "/etc/hostname", False),
        ([], "model.onnx", False),
        ([], "file:///etc/hostname", False),
        ([], "store://../secret", False),
        (["s3://data/team"], "s3://data/team", True),
        (["s3://data/team"], "s3://data/team/*.npz", True),
        (["s3://data/team"], "s3://data/team-private/0.npz", False),
        (["s3://data/team"], "s3://data/team*", False),
        (["s3://data/team"], "s3://data/team/../other/0.npz", False),
        (["s3://data/team"], "s3://own/model.onnx", False),
        (["s3://"], "s3://any/model.onnx", True),
        (["/"], "/etc/hostname", False),
    ],
)
def test_allowed_sources(allowed, uri, is_allowed):
    settings = Settings(store_url="s3://own/calibrant", allowed_sources=allowed)
    if is_allowed:
        assert check_allowed(uri, settings) is None
    else:
        with pytest.raises(CalibrantError):
            check_allowed(uri, settings)


def test_a_name_that_is_not_unicode_matters_only_for_a_shard(tmp_path):
    sources, later = (Sources(open_store(tmp_path / "store"), Settings(allow_local_paths=True)) for _ in "ab")
    for name in ("0.npz", "caf\udce9.txt"):
        (tmp_path / name).touch()
    assert len(sources.expand([str(tmp_path)])) == 1
    (tmp_path / "caf\udce9.npz").touch()
    assert len(sources.expand([str(tmp_path)])) == 1
    with pytest.raises(CalibrantError, match="rename"):
        later.expand([str(tmp_path)])


@pytest.mark.parametrize("where", ["calib", "calib/*"])
def test_a_broken_link_is_named_if_it_stands_for_a_shard(tmp_path, where):
    (tmp_path / "calib").mkdir()
    (tmp_path / "calib/0.npz").touch()
    (tmp_path / "calib/latest").symlink_to("gone")
    assert find_files(str(tmp_path / where))[1] == [tmp_path / "calib/0.npz"]

    (tmp_path / "calib/1.npz").symlink_to("gone")
    with pytest.raises(CalibrantError, match=r"1\.npz.* link .*gone") as raised:
        find_files(str(tmp_path / where))
    assert raised.value.code == "not_found"
