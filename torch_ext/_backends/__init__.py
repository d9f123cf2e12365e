"""The choice of a backend: our kernels, or one of PyTorch's.

`choice` has the mechanism. `attention`, `lstm` and `grouped` each have a record of plain facts
about a call, the backends with what they support, and a table of rows over those facts.
docs/backends.md shows the outcome for each GPU.
"""
