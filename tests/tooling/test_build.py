"""What setup.py refuses, and that the Makefile keeps a user's text and paths as they are."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import setuptools
import torch
from torch.utils import cpp_extension

from tests.support import devices
from tests.support.devices import ROOT

AWKWARD = [
    "it's.txt",
    'two  "words"',
    "-n",
    "$HOME $(shell touch ran) $(touch ran) `touch ran`",
    "a\\b; touch ran # %, *\ntouch ran",
]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Runs setup.py up to the compiling, on a pretended machine. Returns what it recorded."""

    def run(*, gpus, wish="", torch_cuda="13.0", nvcc=False, folder="checkout"):
        (tmp_path / folder / "torch_ext").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / folder)
        if nvcc:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin" / "nvcc").touch()
        monkeypatch.setenv("TORCH_EXT_CUDA", wish)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(setuptools, "setup", lambda **_: None)
        runpy.run_path(str(ROOT / "setup.py"))
        return runpy.run_path("torch_ext/_build_info.py")

    return run


def test_a_gpu_without_nvcc_stops_the_build(configure):
    with pytest.raises(SystemExit, match=r"has a GPU, but nvcc.*CUDA_HOME.*TORCH_EXT_CUDA=0"):
        configure(gpus=1)
    assert os.listdir("torch_ext") == []


def test_asking_for_cuda_without_nvcc_stops_the_build(configure):
    with pytest.raises(SystemExit, match=r"TORCH_EXT_CUDA=1 .* nvcc was not found"):
        configure(gpus=0, wish="1")


@pytest.mark.parametrize(
    ("machine", "cuda"),
    [
        ({"gpus": 1, "wish": "0"}, None),
        ({"gpus": 1, "wish": "0", "nvcc": True}, None),
        ({"gpus": 0}, None),
        ({"gpus": 1, "torch_cuda": None}, None),  # ROCm's torch
        ({"gpus": 1, "nvcc": True}, "13.0"),
        ({"gpus": 0, "nvcc": True}, "13.0"),
    ],
)
def test_any_other_machine_builds(configure, machine, cuda):
    assert configure(**machine)["CUDA_VERSION"] == cuda


@pytest.mark.parametrize("folder", ["a$(b)", "a:b", "a`b`", 'a"b'])
def test_a_path_that_ninja_or_nvcc_would_interpret_is_refused(configure, folder):
    with pytest.raises(SystemExit, match=rf"cannot take a path that contains '\{folder[1]}'"):
        configure(gpus=0, nvcc=True, folder=folder)


def make_checkout(folder, python):
    """The build's files with no sources, and a .venv whose Python is the shell command `python`."""
    for name in ("tools", "csrc/cuda", "tests", "torch_ext", ".venv/bin"):
        (folder / name).mkdir(parents=True)
    for name in ("Makefile", "setup.py", "requirements.txt", "tools/strict-nvcc"):
        shutil.copy(ROOT / name, folder / name)
    (folder / ".venv/installed").touch()
    (folder / ".venv/bin/python").write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    (folder / ".venv/bin/python").chmod(0o755)
    return folder


def make(checkout, *arguments, **environment):
    """Without the variables of a `make` that runs this suite. Returns the last line printed."""
    outer = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "ARGS", "MODEL", "OUT", "PYTHON", "TEXT")
    inherited = {name: value for name, value in os.environ.items() if name not in outer}
    options = {"cwd": checkout, "env": inherited | environment, "text": True}
    run = subprocess.run(["make", "--silent", *arguments], capture_output=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.strip().rpartition("\n")[2]


@pytest.fixture
def echoing_checkout(tmp_path):
    """Its Python prints its arguments. Nothing may run the `touch ran` in a text."""
    echo = [sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    yield make_checkout(tmp_path / 'it\'s "a" $(touch ran) `touch ran`', shlex.join(echo))
    assert list(tmp_path.rglob("ran")) == []


needs_make = pytest.mark.skipif(shutil.which("make") is None, reason="needs make")


@needs_make
@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize(
    ("target", "variable"),
    [("demo", "TEXT"), ("finetune", "TEXT"), ("finetune", "MODEL"), ("gpu-check", "OUT")],
)
def test_a_variable_reaches_its_program_as_it_was_typed(echoing_checkout, target, variable, text):
    python = f"PYTHON={echoing_checkout}/.venv/bin/python"
    from_command_line = make(echoing_checkout, target, python, f"{variable}={text}")
    from_environment = make(echoing_checkout, target, python, **{variable: text})
    for printed in (from_command_line, from_environment):
        assert json.loads(printed)[2:] == [f"--{variable.lower()}={text}"]


@needs_make
def test_args_are_split_by_the_shell_and_not_expanded_by_make(echoing_checkout):
    printed = make(echoing_checkout, "demo", "ARGS=--steps 3 --text 'a $b $(shell touch ran)'")
    assert json.loads(printed)[2:] == ["--steps", "3", "--text", "a $b $(shell touch ran)"]


@needs_make
def test_the_newest_torch_gets_a_copy_of_the_working_tree(echoing_checkout):
    checkout, copy = echoing_checkout, echoing_checkout / "build/newest-torch"
    shutil.copytree(checkout / ".venv", copy / ".venv")
    (copy / "deleted.py").touch()
    (checkout / ".gitignore").write_text("/.venv/\n/build/\n*.so\n")
    (checkout / "_C.so").touch()
    (checkout / "requirements.txt").write_text("torch==2.11.0\n")
    subprocess.run(["git", "init", "--quiet"], cwd=checkout, check=True)
    # In place of pip and the build: the copy's own Makefile shows what it was given.
    with open(checkout / "Makefile", "a") as makefile:
        makefile.write('$(VENV):\n\t@:\nbuild:\n\techo "$$TORCH_EXT_CUDA $$PIP_UPGRADE" > given\n')

    printed = make(checkout, "test-newest-torch", "ARGS=-k 'a $b'")
    assert json.loads(printed)[-2:] == ["-k", "a $b"]
    assert (copy / "given").read_text() == "0 1\n"
    assert "torch" in (copy / "requirements.txt").read_text().splitlines()
    assert (checkout / "requirements.txt").read_text() == "torch==2.11.0\n"
    assert not any(path.exists() for path in (copy / "deleted.py", copy / "_C.so"))


@needs_make
@pytest.mark.skipif(not devices.built_with_cuda(), reason="needs nvcc")
def test_a_checkout_with_spaces_and_an_apostrophe_builds(tmp_path):
    checkout = make_checkout(tmp_path / "-it's here, (2)", shlex.quote(sys.executable))
    (checkout / "csrc/shared.h").write_text("int answer();\n")
    (checkout / "csrc/cuda/kernel.cu").write_text('#include "shared.h"\n__global__ void run() {}\n')
    (checkout / "csrc/host.cpp").write_text('#include "shared.h"\nint answer() { return 1; }\n')
    toolkit = tmp_path / "the toolkit's folder"
    toolkit.symlink_to(cpp_extension.CUDA_HOME)
    make(checkout, "build", f"CUDA_HOME={toolkit}", TORCH_CUDA_ARCH_LIST="8.0")
    assert len(list(checkout.glob("torch_ext/_C*.so"))) == 1
