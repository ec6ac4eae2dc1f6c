"""Calling the command line from tests."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from mmseg_volo_lite.cli import main

ROOT = Path(__file__).parents[1]
# So that `torchrun` and `mmseg-volo` are those of the Python that runs the tests.
ENVIRONMENT = os.environ | dict(
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)


def run(*words):
    return main([str(word) for word in words])


def start(*words, env=None, **options):
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    return subprocess.Popen(
        [str(word) for word in words], env=ENVIRONMENT | (env or {}), **output, **options
    )


def finish(process, status=0):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == status, output
    return output


def refusal(capsys, *words):
    """The message of a command that must exit 2."""
    capsys.readouterr()
    assert run(*words) == 2
    return capsys.readouterr().err


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text("utf-8"))


def weights(path):
    return torch.load(path)["state_dict"]


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return all(torch.equal(first[name], second[name]) for name in first)


def examples(page, language="python"):
    """The code blocks of one page of the manual."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
