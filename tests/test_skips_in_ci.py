import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
NEEDS_KAFKA = "def test_it(kafka): pass"
SKIPS_MODULE = "import pytest; pytest.skip('no java on PATH', allow_module_level=True)"


@pytest.mark.parametrize(
    ("source", "ci", "passes"), [(NEEDS_KAFKA, "", True), (NEEDS_KAFKA, "true", False), (SKIPS_MODULE, "true", False)]
)
def test_a_missing_java_skips_with_its_reason_except_in_ci(tmp_path, source, ci, passes):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(source)
    environment = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(TESTS), "CI": ci}
    command = [sys.executable, "-m", "pytest", "-ra"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == passes
    assert "no java on PATH" in done.stdout
