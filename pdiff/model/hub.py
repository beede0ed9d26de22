"""Models on the Hugging Face hub, which are named `hf://OWNER/NAME[@REVISION][/FOLDER]`."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from pdiff.errors import ModelError

# The prefix keeps a mistyped path from fetching a stranger's model. `Path` takes a slash from it.
_PREFIX = re.compile(r"hf:[/\\]+")
_NAME = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.+?))?/?")


def is_on_hub(model: str | Path) -> bool:
    return _PREFIX.match(str(model)) is not None


def download(model: str | Path, files: Sequence[str]) -> Path:
    """The folder in the hub's cache that holds these files of a model, all from one commit."""
    from huggingface_hub import hf_hub_download

    name = _PREFIX.sub("", str(model), count=1).replace("\\", "/")
    parts = _NAME.fullmatch(name)
    if parts is None or ".." in name.split("/"):
        raise ModelError(f"Name a model on the hub as hf://OWNER/NAME, and not as hf://{name}.")
    revision = parts["revision"] and unquote(parts["revision"])
    for file in files:
        try:
            path = Path(
                hf_hub_download(parts["repo"], file, subfolder=parts["folder"], revision=revision)
            )
        except Exception as error:  # Its errors, and its HTTP client's, share no narrower class.
            reason = " ".join(str(error).split())
            raise ModelError(
                f"The {file} of {name} on the hub can't be fetched: {reason}"
            ) from error
        # The cache names a snapshot's folder after its commit.
        revision = path.parents[len(Path(parts["folder"] or "").parts)].name
    return path.parent
