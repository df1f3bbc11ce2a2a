"""Ask huggingface.co for a repository's listing, and for the bytes of a file."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.reporter import format_size

_ANSWER_SECONDS = 15
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NEEDS_TOKEN = "a gated or private repository needs HF_TOKEN, from an account that has access"


class HubError(ModelError):
    """The hub refused."""


class HubUnavailableError(HubError):
    """The hub could not be reached, or is busy. Trying again may help."""


@dataclass(frozen=True)
class RemoteFile:
    """`digest` is a large file's SHA-256, or Git's SHA-1 of a small one."""

    repository: str
    revision: str
    name: str
    size: int
    digest: str


@dataclass(frozen=True)
class Listing:
    """The files of a repository's current revision, by name."""

    repository: str
    revision: str
    files: Mapping[str, RemoteFile]

    def checked(self, name: str) -> RemoteFile:
        """Its revision, name and digest all become paths."""
        if name not in self.files:
            raise ModelError(f"{self.repository} is incomplete: it lacks {name}")
        if not _DIGEST.fullmatch(self.revision) or {"", ".", ".."} & set(name.split("/")):
            raise HubError(f"the hub's listing of {self.repository} is not valid, at {name!r}")
        if not _DIGEST.fullmatch(self.files[name].digest):
            raise HubError(f"the hub withholds the checksums of {self.repository}: {_NEEDS_TOKEN}")
        return self.files[name]


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def list_files(repository: str) -> Listing:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    files = {}
    with _explained(repository):
        # The listing has no time limit and retries for long, so ask something that fails fast first.
        revision = str(HfApi().model_info(repository, timeout=_ANSWER_SECONDS).sha)
        for entry in HfApi().list_repo_tree(repository, recursive=True, revision=revision):
            if isinstance(entry, RepoFile):
                digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
                files[entry.path] = RemoteFile(repository, revision, entry.path, entry.size, digest)
    return Listing(repository, revision, files)


def read(file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
    """From `start` to at least `end`, as the bytes arrive."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    with (
        _explained(file.repository),
        get_session().stream(
            "GET",
            hf_hub_url(file.repository, file.name, revision=file.revision),
            headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        ) as response,
    ):
        hf_raise_for_status(response)
        # Some mirrors ignore the range, and send the whole file.
        at = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for piece in response.iter_bytes():
            if wanted := piece[max(start - at, 0) : file.size - at]:
                yield wanted
            at += len(piece)
            if at > file.size:
                break
        if at < end:
            raise EOFError(f"{file.name} ended early")


def require_space(folder: Path, size: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise ModelError(
            f"{folder} has {format_size(free)} free, but the model needs {format_size(size)}. "
            "`hipfire list` and `hipfire rm` help to make room"
        )


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise HubError(f"{repository} is not downloaded, and HF_HUB_OFFLINE is set") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        answer = f"cannot get {repository}: the hub answered {status}"
        if status >= HTTPStatus.TOO_MANY_REQUESTS or status == HTTPStatus.REQUEST_TIMEOUT:
            raise HubUnavailableError(f"{answer}. Try again later") from error
        raise HubError(f"{answer}. Check the name; {_NEEDS_TOKEN}") from error
    except errors.HFValidationError as error:
        raise HubError(f"{repository} is not a valid name for a repository") from error
    except Exception as error:  # the client's transport and its exceptions change between releases
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise HubUnavailableError(
            f"cannot download {repository}: {cause}. Check the network, or pass a GGUF file with -m; "
            "flash-next:tiny needs no download"
        ) from error
