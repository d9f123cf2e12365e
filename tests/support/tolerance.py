"""The tolerance rule, by which every inexact result is judged.

A result's largest error is at most twice that of plain PyTorch in the same dtype, plus
k * eps * (the call's largest reference output or gradient). k is 1 for 16-bit types, otherwise 8.
A sum of n terms may err by sqrt(n) times the eps of its accumulator instead.
"""

import torch


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def allowed_errors(exact, plain, dtype, sum_lengths=None):
    """The rule's bound for each result. `exact` is from float64 and `plain` from `dtype`."""
    k = 1 if dtype.itemsize == 2 else 8
    slack = k * torch.finfo(dtype).eps * max(map(largest, exact.values()))
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    return {
        name: 2 * largest(plain[name].double() - exact[name])
        + max(slack, (sum_lengths or {}).get(name, 0) ** 0.5 * eps * largest(exact[name]))
        for name in exact
    }


def assert_within_tolerance(results, exact, plain, dtype, sum_lengths=None):
    assert results.keys() == exact.keys()
    failures = []
    for name, allowed in allowed_errors(exact, plain, dtype, sum_lengths).items():
        assert results[name].shape == exact[name].shape, name
        assert exact[name].isfinite().all(), f"the reference's {name} is not finite"
        assert plain[name].isfinite().all(), f"plain PyTorch's {name} is not finite"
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
