"""One stage of `make gpu-check`: commands that share a log, and the run's deadline."""

import contextlib
import io
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
PACKAGES = WORK / "packages"  # where the wheels of `make gpu-wheels` are installed
CORES = len(os.sched_getaffinity(0))

CUT_OFF = "cut off at the deadline"
# An interrupted pytest needs this long to print the failures so far.
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Outcome:
    passed: bool
    text: str

    @property
    def last_line(self) -> str:
        return self.text.strip().rpartition("\n")[2].strip("= ")


class Stage:
    def __init__(self, log: Path, deadline: float, is_rehearsal: bool) -> None:
        """`deadline` is a value of `time.monotonic`."""
        self.log = log
        self.deadline = deadline
        self.is_rehearsal = is_rehearsal
        self.device = "cpu" if is_rehearsal else "cuda"
        log.write_bytes(b"")

    def note(self, text: str) -> None:
        self._write(f"{text}\n".encode())

    def run(
        self, *command: object, cwd: Path = ROOT, env: Mapping[str, str] | None = None
    ) -> Outcome:
        """The command ends, with all that it has started, at the deadline or with this process."""
        words = list(map(str, command))
        self.note(f"$ {shlex.join(words)}")
        seconds = self.deadline - GRACE_SECONDS - time.monotonic()
        passed, text = self._run_for(seconds, words, cwd, env or {}) if seconds > 0 else (False, "")
        if not passed and time.monotonic() >= self.deadline - GRACE_SECONDS:
            self.note(f"\n{CUT_OFF}")
            text += f"\n{CUT_OFF}"
        return Outcome(passed, text)

    def python(self, *arguments: object, **options: Any) -> Outcome:
        return self.run(sys.executable, *arguments, **options)

    def _run_for(
        self, seconds: float, words: list[str], cwd: Path, env: Mapping[str, str]
    ) -> tuple[bool, str]:
        limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", str(seconds)]
        folders = filter(None, [str(ROOT), str(PACKAGES), os.environ.get("PYTHONPATH")])
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=TERM", *limit, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(folders),
                "PYTHONUNBUFFERED": "1",
                **env,
            },
        )
        with process, ThreadPoolExecutor(1) as pool:
            output = pool.submit(self._stream, process.stdout)
            try:
                status = process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # `timeout` leads a process group
            return status == 0, output.result()

    def _stream(self, pipe: io.BufferedReader) -> str:
        output = bytearray()
        for chunk in iter(pipe.read1, b""):
            self._write(chunk)
            output += chunk
        return output.decode(errors="replace")

    def _write(self, data: bytes) -> None:
        """To the log and the terminal at once, so that a run that is killed leaves all it had."""
        with self.log.open("ab") as log:
            log.write(data)
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any], most: int = CORES) -> list:
    with ThreadPoolExecutor(most) as pool:
        return list(pool.map(function, items))
