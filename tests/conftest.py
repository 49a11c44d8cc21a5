import os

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

pytest_plugins = [
    "tests.support.servers",
    "tests.support.fleet",
    "tests.support.api",
    "tests.support.browser",
]
