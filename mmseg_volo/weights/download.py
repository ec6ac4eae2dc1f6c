"""Fetching checkpoints into PyTorch's cache, or Hugging Face's."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import torch

from mmseg_volo_lite.errors import UserError

_HUB_FILE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+)")


class DownloadError(UserError):
    """A checkpoint's URL could not be fetched."""


def is_url(source: str) -> bool:
    """Whether a checkpoint has to be downloaded."""
    return source.startswith(("http://", "https://"))


def download(url: str, *, afresh: bool = False) -> Path:
    """The cached copy of a URL. It is fetched if there is none, or if `afresh`."""
    try:
        if match := _HUB_FILE.match(url):
            from huggingface_hub import hf_hub_download

            repository, revision, name = map(unquote, match.groups())
            link = hf_hub_download(repository, name, revision=revision, force_download=afresh)
            return Path(link).resolve()  # deleting only the link would keep the content cached
        # Named after the whole URL: many different files are called model.pth.
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{Path(urlparse(url).path).name}"
        path = Path(torch.hub.get_dir(), "checkpoints", name)
        if afresh or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        return path
    except Exception as error:  # each HTTP client has exceptions of its own
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(f"Could not download {url}: {reason}") from error
