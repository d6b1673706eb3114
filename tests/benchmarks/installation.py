"""The installations of cannstream that a benchmark can run."""

import subprocess
import sys
from dataclasses import dataclass

from benchmarks.measure import BenchmarkError

IMPORT_ALL = """
import cannstream, importlib, pkgutil
for module in pkgutil.walk_packages(cannstream.__path__, "cannstream."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(*cannstream.__path__)
"""


@dataclass(frozen=True)
class Installation:
    """One copy of cannstream, which runs under the interpreter that the words of `python` start."""

    name: str = "cannstream"
    python: tuple[str, ...] = (sys.executable,)

    @property
    def command(self):
        return [*self.python, "-m", "cannstream"]

    def compile(self):
        """Imports every module, which leaves its bytecode. Gives the package's folder."""
        done = subprocess.run([*self.python, "-c", IMPORT_ALL], capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"{self.name} cannot be imported:\n{done.stderr[-2000:].strip()}")
        return done.stdout.strip()


def this_and_baseline(baseline_python, cache):
    """Both keep their bytecode in `cache`, so that they start alike. Only this one sees the caller's PYTHONPATH."""
    alike = "-u", "PYTHONDONTWRITEBYTECODE", "PYTHONSAFEPATH=1", f"PYTHONPYCACHEPREFIX={cache.absolute() / 'bytecode'}"
    return (
        Installation("cannstream", ("env", *alike, sys.executable)),
        Installation("baseline", ("env", "-u", "PYTHONPATH", *alike, baseline_python)),
    )


def in_turn(sides, runs):
    """Each run's number with each side. Every second run goes backwards, so that no side always follows the other."""
    for number in range(1, runs + 1):
        for side in sides if number % 2 else reversed(sides):
            yield number, side
