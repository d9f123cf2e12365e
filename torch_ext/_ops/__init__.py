"""What Python knows of each family of ops, behind the public names of `functional` and `nn`.

A family is one module, or a package of these:

    autograd    its autograd Functions, registered as differentiable ops
    backends    the facts of a call, PyTorch's backends, and the table that chooses from them
    library     gathers those facts, and translates a call to PyTorch's function
    flops       what FlopCounterMode counts
"""
