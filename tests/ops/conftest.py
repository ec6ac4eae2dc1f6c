from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def interpreter_takes_loop_bounds(monkeypatch):
    """Older Tritons' interpreters call `int` on an array of one value, which NumPy 2.4 refuses."""
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    stock = interpreter._patch_lang_tensor

    def patch_tensor(tensor, *scope):
        stock(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
