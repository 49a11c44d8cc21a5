import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def codes_in(source):
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call):
            first = call.args[:1] if re.fullmatch(r"\w*Error", ast.unparse(call.func)) else []
            for argument in first + [keyword.value for keyword in call.keywords if keyword.arg == "code"]:
                if isinstance(argument, ast.Constant) and re.fullmatch(
                    r"[a-z\d]+(_[a-z\d]+)*", str(argument.value)
                ):
                    yield argument.value


def test_every_code_is_in_the_troubleshooting_page_and_none_there_is_stale():
    files = [path for folder in ("service", "api", "workers") for path in (ROOT / folder).rglob("*")]
    sources = {path: path.read_text() for path in files if path.suffix in (".py", ".lua")}
    raised = {code for path, text in sources.items() if path.suffix == ".py" for code in codes_in(text)}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`(\w+)`", " ".join(rows)))
    assert raised - documented == set()
    assert documented - set(re.findall(r"""["'](\w+)["']""", " ".join(sources.values()))) == set()
