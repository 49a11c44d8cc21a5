import os
import subprocess
import sys

from tests.support.api import engine

# FUZZ_EXAMPLES=500 makes a thorough run of it.
EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "8")


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(api, tmp_path):
    job = api.submit()
    api.finish(engines=[engine()])
    # Half the requests would otherwise stop at a 404.
    (tmp_path / "schemathesis.toml").write_text(
        f'[[operations]]\ninclude-path-regex = "/(log|events|artifacts|engine)"\n'
        f'parameters = {{ "path.id" = "{job}", "path.name" = "net" }}\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    phases = "coverage,fuzzing" if "FUZZ_EXAMPLES" in os.environ else "fuzzing"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", "--seed", "1"]
    options = [
        "--checks",
        checks,
        "--phases",
        phases,
        "--max-examples",
        EXAMPLES,
        "--suppress-health-check",
        "all",
    ]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
