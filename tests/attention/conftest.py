import pytest

from tests.support import layouts


@pytest.fixture
def check_fused(tensor_core_device, matrix_unit, monkeypatch, capfd):
    """`Case.check`, which also insists that both passes took the fused kernels."""
    monkeypatch.setenv("TORCH_EXT_LOG", "1")

    def check(case, layout=layouts.contiguous):
        results = case.check(tensor_core_device, layout)
        log = capfd.readouterr().err
        assert f": {matrix_unit} kernel on" in log
        assert f": {matrix_unit} kernel, backward on" in log
        return results

    return check
