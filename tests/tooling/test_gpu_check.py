"""The parts of `make gpu-check` that its rehearsal does not reach."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

from tools import sweep
from tools.stage import CUT_OFF, GRACE_SECONDS, ROOT, Stage


def test_the_sweep_knows_every_tunable():
    text = "".join(file.read_text() for file in sweep.SOURCES.rglob("*.*"))
    variants = list(sweep.variants())
    assert {variant.name for variant in variants} == set(re.findall(r"TORCH_EXT_TUNE_(\w+)", text))
    for variant in variants:
        assert variant.ops
        assert variant.sources
        assert variant.value != variant.default


def test_a_header_reaches_the_files_that_include_it():
    variant = next(v for v in sweep.variants() if v.name == "ROWS_BLOCK_THREADS")
    names = {f"{source.parent.name}/{source.stem}" for source in variant.sources}
    assert names == {"norm/backward", "norm/forward", "softmax/softmax_dropout"}


def stage_in(folder, seconds=600):
    return Stage(folder / "log", time.monotonic() + GRACE_SECONDS + seconds, is_rehearsal=True)


def wait_until(condition):
    """The limit is only there so that a failure does not hang the suite."""
    limit = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.02)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def test_a_stage_goes_on_after_a_failure_and_logs_it(tmp_path, capfd):
    stage = stage_in(tmp_path)
    assert not stage.run("bash", "-c", "echo wrong >&2; exit 3").passed
    assert "No such file" in stage.run("no-such-program").last_line
    assert stage.run("echo", "== right ==").last_line == "right"
    assert re.search("wrong.*no-such-program.*right", stage.log.read_text(), re.DOTALL)
    assert capfd.readouterr().out == stage.log.read_text()


def test_one_deadline_ends_a_command_and_keeps_the_next_from_starting(tmp_path):
    stage = stage_in(tmp_path, seconds=0.1)
    for done in (stage.run("sleep", "600"), stage.run("touch", tmp_path / "late")):
        assert (done.passed, done.last_line) == (False, CUT_OFF)
    assert not (tmp_path / "late").exists()


def test_what_a_command_leaves_running_is_ended(tmp_path):
    child = stage_in(tmp_path).run("bash", "-c", "sleep 600 & echo $!").last_line
    wait_until(lambda: not is_running(child))


def test_a_run_that_is_killed_leaves_its_log_and_no_process(tmp_path):
    source = (
        "import pathlib, sys, time, tools.stage as stage;"
        "stage.Stage(pathlib.Path(sys.argv[1]), time.monotonic() + 600, True)"
        ".run('bash', '-c', 'sleep 600 & echo child $!; wait')"
    )
    (log := tmp_path / "log").touch()
    with subprocess.Popen([sys.executable, "-c", source, log], cwd=ROOT) as run:
        wait_until(lambda: re.search(r"child \d+\n", log.read_text()))
        run.kill()
    wait_until(lambda: not is_running(log.read_text().split()[-1]))
