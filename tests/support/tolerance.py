"""Comparisons of results: by the tolerance rule of `torch_ext/_tolerance.py`, or bit for bit."""

import torch

from torch_ext._tolerance import LooseBoundError, allowed_error, largest


def assert_within_tolerance(results, exact, plain, dtype, *, sum_lengths=None, cancelling=None):
    """Judges each result on its own scale. `exact` is from float64, and `plain` from `dtype`.

    `sum_lengths` and `cancelling` give `allowed_error`'s options for some results, by name.
    """
    assert results.keys() == exact.keys()
    failures = []
    for name in exact:
        assert results[name].shape == exact[name].shape, name
        assert exact[name].isfinite().all(), f"the reference's {name} is not finite"
        assert plain[name].isfinite().all(), f"plain PyTorch's {name} is not finite"
        try:
            allowed = allowed_error(
                exact[name],
                plain[name],
                dtype,
                sum_length=(sum_lengths or {}).get(name, 0),
                cancelling=(cancelling or {}).get(name),
            )
        except LooseBoundError as refusal:
            failures.append(f"{name} cannot be judged: {refusal}")
            continue
        error = largest(results[name].double() - exact[name])
        if not error <= allowed:  # Written so that NaN fails.
            failures.append(f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed")
    assert not failures, "; ".join(failures)


def same_bits(first, second):
    """Unlike torch.equal, this finds NaN equal to itself and tells 0 from -0."""
    alike = first.dtype == second.dtype and first.shape == second.shape
    return alike and torch.equal(_bytes(first), _bytes(second))


def assert_identical(first, second):
    assert first.keys() == second.keys()
    differing = [name for name in first if not same_bits(first[name], second[name])]
    assert not differing, f"these differ: {differing}"


def _bytes(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8)
