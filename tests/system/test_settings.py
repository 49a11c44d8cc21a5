import json
import logging
from pathlib import Path

import pytest

from calibrant.errors import SpecError
from calibrant.system.logs import JsonFormatter
from calibrant.system.settings import Settings


def test_settings_reach_another_process_unchanged(monkeypatch):
    monkeypatch.setenv("CALIBRANT_THREADS", "3")
    settings = Settings(threads=None, submit_tokens=["a,b", "c"], allowed_hosts=["[::1]"], cache_size="2GiB")
    for name, value in settings.environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load().model_dump() == settings.model_dump()


def test_values_are_read_as_operators_write_them(monkeypatch):
    monkeypatch.setenv("CALIBRANT_ALLOWED_HOSTS", "[::1], b.invalid,")
    monkeypatch.setenv("CALIBRANT_CHILD_MEMORY_LIMIT", "14GiB")
    monkeypatch.setenv("CALIBRANT_HOME", "~/state")
    settings = Settings.load()
    assert settings.allowed_hosts == ["[::1]", "b.invalid"]
    assert (settings.child_memory_limit, settings.home) == (14 * 2**30, Path.home() / "state")


def test_a_wrong_value_is_named_and_no_secret_is_shown(monkeypatch):
    monkeypatch.setenv("CALIBRANT_REDIS_URL", "redis://:hunter2@redis.invalid")
    monkeypatch.setenv("CALIBRANT_READ_TOKENS", "hunter2")
    assert "hunter2" not in repr(Settings.load())
    monkeypatch.setenv("CALIBRANT_READ_TOKENS", '["hunter2"')
    with pytest.raises(SpecError, match="CALIBRANT_READ_TOKENS") as refusal:
        Settings.load()
    assert "hunter2" not in refusal.value.message


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[2] / "docs/operating.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in manual] == []


def test_a_log_line_is_json_with_its_ids_and_without_secrets():
    quoted = (
        'redis://u:hunter2@r.invalid "Bearer hunter2hunter2" https://s.invalid/k?X-Amz-Signature=hunter2"\n'
    )
    record = logging.makeLogRecord({"msg": "task_failed", "job": "j1", "task": "0001-plan", "error": quoted})
    line = json.loads(JsonFormatter().format(record))
    assert (line["event"], line["job"], line["task"]) == ("task_failed", "j1", "0001-plan")
    assert line["error"] == 'redis://u:***@r.invalid "Bearer ***" https://s.invalid/k?X-Amz-Signature=***"\n'


def test_with_no_home_folder_the_error_names_the_setting(monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    with pytest.raises(SpecError, match="CALIBRANT_HOME"):
        Settings.load()
    monkeypatch.setenv("CALIBRANT_HOME", "/somewhere")
    assert str(Settings.load().home) == "/somewhere"
