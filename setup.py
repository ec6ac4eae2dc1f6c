import tomllib
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithStartupHook(build_py):
    """Install the .pth file that lets `mmseg.models` import before `mmseg_volo` does."""

    def run(self):
        super().run()
        editable = getattr(self, "editable_mode", False)
        target = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.mkpath(target)
        # Copied beside the .pth file, which may run before an editable install's own does.
        self.copy_file("_mmseg_volo_startup.py", str(Path(target, "_mmseg_volo_startup.py")))
        Path(target, "mmseg_volo.pth").write_text("import _mmseg_volo_startup\n")


def _lite_requirements():
    """This wheel includes the lite package. MMCV wants OpenCV with windows; ONNX is an extra."""
    lite = tomllib.loads(Path("lite/pyproject.toml").read_text(encoding="utf-8"))
    needed = (name.replace("-headless", "") for name in lite["project"]["dependencies"])
    return [name for name in needed if not name.startswith("onnxruntime")]


setup(
    name="mmseg_volo",
    version="0.1.0",
    description="VOLO and TransNeXt semantic segmentation for MMSegmentation",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author="The mmseg_volo developers",
    license="Apache-2.0",
    license_files=["LICENSE"],
    keywords=["semantic segmentation", "mmsegmentation", "VOLO", "TransNeXt"],
    classifiers=[
        "Development Status :: 4 - Beta",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Topic :: Scientific/Engineering :: Image Recognition",
    ],
    python_requires=">=3.11,<3.14",
    packages=[
        *find_packages(include=["mmseg_volo*"]),
        *find_packages("lite", include=["mmseg_volo_lite*"]),
        "mmseg_volo.configs",
    ],
    py_modules=["_mmseg_volo_startup"],
    package_dir={"mmseg_volo.configs": "configs", "mmseg_volo_lite": "lite/mmseg_volo_lite"},
    package_data={
        "mmseg_volo": ["py.typed"],
        "mmseg_volo_lite": ["py.typed", "labels/*.json", "scoring/*.html"],
        "mmseg_volo.configs": ["_base_/*.py", "_base_/*/*.py"],
    },
    include_package_data=False,
    install_requires=[
        *_lite_requirements(),
        "torch>=2.9,<2.15",
        "mmsegmentation==1.2.2",
        "mmengine==0.10.7",
        "mmcv-lite==2.1.0",
        "ftfy>=6",  # mmseg imports this and regex without declaring them
        "regex",
        "filelock>=3.12",
        "huggingface_hub>=1",
        "safetensors>=0.5",
    ],
    extras_require={
        "onnx": ["onnx>=1.18", "onnxruntime>=1.22", "onnxscript>=0.5"],
        "dev": [
            "cityscapesscripts>=2.2",
            "hypothesis>=6",
            "import-linter>=2.3",
            "mypy>=2.5,<2.6",
            "pytest>=8",
            "pytest-xdist>=3",
            "ruff>=0.17,<0.18",
            "tensorboard>=2.18",
            "timm>=1.0",
        ],
    },
    entry_points={"console_scripts": ["mmseg-volo = mmseg_volo_lite.cli:main"]},
    cmdclass={"build_py": BuildWithStartupHook},
)
