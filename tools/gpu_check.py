"""Builds, tests, times and sanitises on a GPU, with this Python's torch and no network.

Each stage leaves a log in the folder --out, and the benchmarks also leave <gpu>.json.
"""

import argparse
import re
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks import tables
from tools import sweep
from tools.stage import CORES, PACKAGES, ROOT, WORK, Outcome, Stage, in_parallel

STAGES = ("test", "mma_sync", "bench", "compiled", "sweep", "sanitize")
# They come first by default, and share a build in which a kernel that hangs fails instead.
TEST_STAGES = ("test", "mma_sync")
WHEELS = ROOT / "build" / "wheels"
# The benchmarks with a peer that torch.compile makes, slowest first.
COMPILING = (
    *("step_encoder", "attention_block", "step_experts", "attention"),
    *("softmax_dropout", "rms_norm", "rms_norm_backward_quant", "swiglu"),
    *("dropout_add_layer_norm", "dropout_add_rms_norm"),
)
REHEARSED = ["tests/norm/test_rms_norm.py", "tests/grouped/test_kernels.py"]
# Each has a CUDA context of its own.
MOST_PROCESSES = min(CORES, 12)
PRINT_CAPABILITY = "import torch; print(*torch.cuda.get_device_capability(), sep='.')"


def build(stage: Stage, traps_hangs: bool) -> Outcome:
    """A rehearsal uses the ordinary build, as the simulator has no timer for the trap."""
    if not stage.is_rehearsal and not stage.python("-c", PRINT_CAPABILITY).passed:
        return Outcome(False, "PyTorch finds no GPU; --rehearse runs on the CPU")
    settings = {"TORCH_EXT_CUDA": "1", "TORCH_EXT_TRAP_HANGS": str(int(traps_hangs))}
    env = {} if stage.is_rehearsal else settings
    done = stage.python("setup.py", "build_ext", "--inplace", "--force", env=env)
    return Outcome(True, f"{done.text}\nbuilt") if done.passed else done


def pytest(stage: Stage, *options: str) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--devices", stage.device]
    return [*command, *options, *REHEARSED * stage.is_rehearsal]


def workers(stage: Stage) -> list[str]:
    count = 0 if stage.is_rehearsal else MOST_PROCESSES
    return ["-n", str(count), "--dist", "worksteal"] if find_spec("xdist") else []


def test(stage: Stage) -> Outcome:
    wheels = [] if stage.is_rehearsal else sorted(WHEELS.glob("*.whl"))
    if wheels:
        options = ["-q", "--no-index", "--no-deps", "--no-compile", "--upgrade", "--target"]
        installed = stage.python("-m", "pip", "install", *options, PACKAGES, *wheels)
        if not installed.passed:
            return installed
    return stage.run(*pytest(stage, *workers(stage), "--durations", "10"))


def mma_sync(stage: Stage) -> Outcome:
    """Hopper can also run the kernels that every other GPU gets."""
    if not stage.is_rehearsal and stage.python("-c", PRINT_CAPABILITY).last_line != "9.0":
        return Outcome(True, "not needed: this GPU has no other tensor-core kernels")
    command = pytest(stage, *workers(stage), "-m", "tensor_cores")
    return stage.run(*command, env={"TORCH_EXT_FORCE_MMA_SYNC": "1"})


def sanitize(stage: Stage) -> Outcome:
    def run(tool: str) -> Outcome:
        sanitizer = f"compute-sanitizer --tool {tool} --error-exitcode 1 --report-api-errors no"
        prefix = (
            [] if stage.is_rehearsal else [*sanitizer.split(), "--kernel-name", "kns=torch_ext"]
        )
        # Without PyTorch's pool, each tensor's bounds are those of an allocation.
        unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        done = stage.run(*prefix, *pytest(stage, "-m", "sanitizer"), env=unpooled)
        counts = re.findall(r"^\d+ (?:passed|failed).*|(?<=SUMMARY: ).*", done.text, re.MULTILINE)
        return Outcome(done.passed, f"{tool}: {', '.join(counts) or done.last_line}")

    outcomes = in_parallel(run, ["memcheck", "racecheck"])
    return Outcome(all(done.passed for done in outcomes), "; ".join(d.text for d in outcomes))


def benchmarks(stage: Stage, folder: str, *options: str) -> Outcome:
    tiny = ["--tiny", "--peers", "uncompiled"] * stage.is_rehearsal
    place = ["--device", stage.device, "--out", (WORK / folder).relative_to(ROOT)]
    return stage.python("-m", "benchmarks", *place, *options, *tiny)


def publish(stage: Stage, *options: str) -> Outcome:
    """Adds its rows to those of the run's earlier stages."""
    done = benchmarks(stage, "bench", "--append", "--seconds", "0.2", *options)
    for file in (WORK / "bench").glob("*.json"):  # even of a run that was cut off
        shutil.copy(file, stage.log.parent)
    return Outcome(done.passed, done.last_line.partition(" Wrote")[0])


def bench(stage: Stage, ops: list[str]) -> Outcome:
    return publish(stage, "--peers", "uncompiled", *(["--op", *ops] if ops else []))


def compiled(stage: Stage, ops: list[str]) -> Outcome:
    """Compiling takes longer than timing, so each shape first compiles in a process of its own."""
    ops = [op for op in COMPILING if op in ops or not ops]
    if not ops:
        return Outcome(True, "not needed: none of these ops has a compiled peer")
    usual = ["--kind", "usual", "--op"]

    def compile_peers(numbered: tuple[int, str]) -> Outcome:
        number, title = numbered
        op, _, dtype, *shape = title.split()
        case = [*usual, op, "--dtype", dtype, "--shape", *shape]
        return benchmarks(stage, f"warm-up/{number}", *case, "--seconds", "0")

    listed = benchmarks(stage, "warm-up", "--list", *usual, *ops)
    titles = re.findall(r"^\w+ usual .*", listed.text, re.MULTILINE)
    in_parallel(compile_peers, enumerate(titles), MOST_PROCESSES)
    return publish(stage, *usual, *ops)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"of {', '.join(STAGES)} (default: {', '.join(TEST_STAGES)})")
    add("--out", type=Path, required=True, help="the folder for the logs and results")
    add("--minutes", type=float, default=9.5, help="for all, the build included (default: 9.5)")
    add("--op", nargs="+", default=[], help="the benchmarks to run (default: all)")
    add("--tunable", default="", help="a pattern: the tunables to sweep (default: all)")
    add("--rehearse", action="store_true", help="run a little of every stage on the CPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"stages must be among {', '.join(STAGES)}, but got {', '.join(unknown)}")
    options.stages = options.stages or (STAGES if options.rehearse else TEST_STAGES)
    options.op = options.op or ["swiglu"] * options.rehearse
    return options


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    deadline = time.monotonic() + 60 * options.minutes
    options.out.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(WORK / "bench", ignore_errors=True)
    outcomes: dict[str, Outcome] = {}
    actions = {
        "test_build": lambda stage: build(stage, traps_hangs=True),
        "build": lambda stage: build(stage, traps_hangs=False),
        "test": test,
        "mma_sync": mma_sync,
        "bench": lambda stage: bench(stage, options.op),
        "compiled": lambda stage: compiled(stage, options.op),
        "sweep": lambda stage: sweep.sweep(stage, outcomes["build"].text, options.tunable),
        "sanitize": sanitize,
    }
    names = [
        name
        for stage in STAGES
        if stage in options.stages
        for name in ("test_build" if stage in TEST_STAGES else "build", stage)
    ]
    heading = "A rehearsal on the CPU: nothing ran on a GPU.\n\n" * options.rehearse
    table = []
    for name in dict.fromkeys(names):
        start = time.monotonic()
        stage = Stage(options.out / f"{name}.log", deadline, options.rehearse)
        done = outcomes[name] = actions[name](stage)
        result, seconds = "passed" if done.passed else "FAILED", f"{time.monotonic() - start:.0f}"
        table.append({"stage": name, "result": result, "s": seconds, "summary": done.last_line})
        summary = f"{heading}{tables.markdown(table)}\n"
        (options.out / "summary.md").write_text(summary)
        if name not in STAGES and not done.passed:
            break

    print(f"\n{summary}", end="")
    return int(not all(done.passed for done in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
