"""What must run before `mmseg_volo` is imported. Every Python start loads this: keep it light.

`mmseg.models` imports mmcv's compiled extension, which mmcv-lite lacks and nothing here calls.
The finder below comes last on `sys.meta_path`, so a real extension wins.
"""

import sys


class _MissingExtension:
    """Finder and loader of a stand-in for `mmcv._ext` whose operators raise when called."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "mmcv._ext":
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        vars(module)["__getattr__"] = _missing_operator


def _missing_operator(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError(
            f"mmcv's operator {name!r} is compiled code, which mmcv-lite does not include. "
            "Replace mmcv-lite with mmcv 2.1.0 to use it."
        )

    return refuse


sys.meta_path.append(_MissingExtension())  # type: ignore[arg-type]
