import os
import signal
from importlib.metadata import version
from importlib.util import find_spec

from hypothesis import HealthCheck, settings

# No test may reach a real cloud account or its metadata address, or a developer's own service.
for name in [name for name in os.environ if name.startswith(("CALIBRANT_", "AWS_"))]:
    if name != "AWS_CA_BUNDLE":
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "ORT_DISABLE_TELEMETRY": "1",
}

# A shell's background job and nohup ignore signals, and the processes that tests start and then signal would
# inherit that. A handler is not inherited, and one that does nothing leaves pytest itself as deaf as it was.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# Properties are seeded, and a busy machine cannot fail them.
settings.register_profile(
    "calibrant",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("calibrant")

# A GPU host may lack what only these import, which would stop `pytest -m gpu`.
collect_ignore = [
    *([] if find_spec("standardwebhooks") else ["jobs/test_webhooks.py", "test_docs.py"]),
    *(["raw/test_transformers.py"] if version("tokenizers").startswith("0.") else []),
]

pytest_plugins = [
    "tests.support.servers",
    "tests.support.fleet",
    "tests.support.api",
    "tests.support.browser",
    "tests.support.releases",
]
