"""Synthetic captures, made once and kept."""

import hashlib
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import BenchmarkError, measure

GENERATOR = Path(__file__).resolve().parents[3] / "shared" / "kit" / "make_capture.py"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cannstream", "benchmarks")
TRACK_RECORD_BYTES = 64
# What a busy node launches.
TASKS_A_SECOND = 50_000
# Of the `train` scenario.
STEP_MS = 50
KERNELS_A_STEP = 400


@dataclass(frozen=True)
class Workload:
    scenario: str
    steps: int
    flags: tuple[str, ...] = ()
    device_logs: bool = False

    def __str__(self):
        return " ".join([self.scenario, "--steps", str(self.steps), *self.flags])

    def capture(self, cache):
        if not GENERATOR.exists():
            raise BenchmarkError(f"the capture generator is not at {GENERATOR}")
        recipe = hashlib.sha256(GENERATOR.read_bytes() + repr(self).encode()).hexdigest()[:12]
        folder = cache / f"{self.scenario}-{self.steps}-{recipe}"
        if not folder.exists():
            print(f"making {self} in {folder}", file=sys.stderr)
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                made = Path(scratch, "made")
                measure([sys.executable, GENERATOR, self.scenario, made, "--steps", self.steps, *self.flags])
                for device in [] if self.device_logs else list(made.glob("*/device_*")):
                    shutil.rmtree(device)
                made.rename(folder)
        [capture] = folder.iterdir()
        return capture

    @staticmethod
    def least_tasks(capture):
        """In training, a track record is at least one task. The few flips are outnumbered by contexts."""
        slices = capture.glob("host/data/*.compact.task_track.slice_*[0-9]")
        return sum(path.stat().st_size for path in slices) // TRACK_RECORD_BYTES
