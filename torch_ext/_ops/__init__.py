"""All that Python knows of each family of ops. `torch_ext.functional` gives the public names.

A family is one module, or a package with these:

    function    the public function: from what people pass, to a call on the chosen backend
    autograd    the autograd Functions around our kernels, registered as differentiable ops
    formula     the same op in ordinary PyTorch, for the calls that no kernel can serve
    backends    the facts of a call, PyTorch's backends, and the table that chooses among them
    library     gathers those facts, and translates a call to PyTorch's function
    flops       what FlopCounterMode counts
"""
