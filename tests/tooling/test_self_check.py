"""python -m torch_ext."""

import re

import pytest
import torch

from tests.support.observe import OpCalls, run_interpreter
from torch_ext import _self_check


def test_the_command_prints_the_facts_and_passes():
    run = run_interpreter("-m", "torch_ext", TORCH_EXT_KERNELS="auto")
    assert run.returncode == 0, run.stdout + run.stderr
    for fact in (f"torch {torch.__version__}", "CUDA kernels", "GPUs", "TORCH_EXT_KERNELS=auto"):
        assert fact in run.stdout


def test_every_family_is_checked_in_both_directions(device, capsys):
    with OpCalls("torch_ext") as seen:
        assert _self_check.main(["--device", device]) == 0, capsys.readouterr().out
    called = {call[0].__name__.split(".")[0] for call in seen.calls}
    backward = {f"{family}_backward" for family in _self_check.CHECKS} | {"grouped_weight_grad"}
    assert backward - called == {"grouped_matmul_backward"}  # which has the other name


def with_wrong_gradient(out):
    out.register_hook(lambda gradient: gradient * 1.1)
    return out


def broken(out):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 1.1, lambda x: x * torch.nan, with_wrong_gradient, broken]
)
def test_a_mismatch_or_an_error_fails_its_row_only(spoil, monkeypatch, capsys):
    check = _self_check.CHECKS["rms_norm"]
    spoiled = check._replace(ours=lambda *inputs: spoil(check.ours(*inputs)))
    monkeypatch.setitem(_self_check.CHECKS, "rms_norm", spoiled)
    assert _self_check.main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+) .*FAILED.*FAILED.*FAILED", printed, re.MULTILINE) == ["rms_norm"]
    assert printed.count(" ok") == 3 * (len(_self_check.CHECKS) - 1)
    assert ("no kernel image" in printed) == (spoil is broken)


def test_a_small_output_is_not_judged_by_large_gradients(monkeypatch, capsys):
    """The output is 1e-6 of its gradient's size, and comes out as zeros."""

    def pytorch(x):
        return x - x.detach() + 1e-6 * x.detach().sin()

    check = _self_check.Check(lambda x: x - x.detach(), pytorch, [(64,)])
    monkeypatch.setattr(_self_check, "CHECKS", {"small": check})
    assert _self_check.main(["--device", "cpu"]) == 1
    assert " ok" not in capsys.readouterr().out


def test_an_unknown_device_is_explained(capsys):
    with pytest.raises(SystemExit):
        _self_check.main(["--device", "gpu"])
    assert "cannot use 'gpu'" in capsys.readouterr().err
