import subprocess
import sys
from importlib.metadata import version

import pytest

import stallwatch

HEAVY = {"aiohttp", "asyncio", "chdb", "faust", "kafka", "langchain", "numpy", "rich", "ssl", "yaml"}


def loaded_by(code):
    run = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    return set(run.stdout.split())


def test_importing_the_package_loads_none_of_its_parts():
    assert {name for name in loaded_by("import stallwatch") if name.startswith("stallwatch.")} == set()


@pytest.mark.parametrize(
    "code",
    [
        "from stallwatch import *; Guard().tool_call('read', {}, 'text')",
        "import stallwatch.cli.hook, stallwatch.adapters.claude_code.hooks",
    ],
)
def test_the_guard_and_the_hook_load_nothing_heavy(code):
    assert loaded_by(code) & HEAVY == set()


def test_a_guard_loads_nothing_that_only_config_files_need():
    assert loaded_by("from stallwatch import Guard; Guard()") & {"difflib", "tomllib", "zoneinfo"} == set()


def test_the_version_is_the_distributions():
    assert stallwatch.__version__ == version("stallwatch")


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(stallwatch, "Gaurd")
    assert "Guard" in dir(stallwatch)
