"""Fetch a repository's files by name, and tell a file that isn't there from a hub that isn't."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from uptrain.errors import UserError, one_line
from uptrain.runtime.progress import log

_DOWNLOADS_AT_ONCE = 8  # As in huggingface_hub's snapshot_download, which can't work without a listing.
# A huge HF_HUB_ETAG_TIMEOUT means "keep waiting", but httpx2 2.19 fails every request if it is over 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 60 * 60)


@dataclass(frozen=True)
class Repository:
    """The client's errors for the network, the disk and bad names share no base class, so all are caught here."""

    name: str
    revision: str | None

    def serves(self, file: str) -> bool:
        """Whether the hub would supply it now. This asks once, where a download retries for half a minute."""
        try:
            url = hf_hub_url(self.name, file, revision=self.revision)
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)  # Its default predates the cap above.
        except Exception as error:
            # A hub that only throttles is there, and a download waits as long as it asks.
            return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
        return True

    def listing(self) -> list[str] | None:
        """None from a mirror that serves only files."""
        try:
            return HfApi().list_repo_files(self.name, revision=self.revision)
        except Exception as error:
            if not _is_refusal(error):
                log.warning("%s can't be listed, so only the usual files are fetched: %s", self.name, one_line(error))
            return None

    def fetch(self, file: str) -> Path | None:
        """Its place in the cache, or None if the hub says that there is no such file. Any other failure is an error."""
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except GatedRepoError:
            raise UserError(f"{self.name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
        except RevisionNotFoundError:
            raise UserError(f"{self.name} has no branch, tag or commit {self.revision} on the hub.") from None
        except RepositoryNotFoundError:
            raise UserError(
                f"{self.name} is neither a folder nor a public hub model. Check the name, or run `hf auth login`."
            ) from None
        except Exception as error:
            # The client raises this one both for a lost connection and for a mirror's bare refusal.
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
            if _is_refusal(cause):
                return None
            raise UserError(
                f"{self.name} is not a folder, and the hub did not supply its {file}: {one_line(cause or error)}"
            ) from None

    def fetch_all(self, files: Iterable[str]) -> list[str]:
        """Returns those that the hub doesn't have."""
        names = sorted(set(files))
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            return [name for name, path in zip(names, pool.map(self.fetch, names), strict=True) if path is None]


def _is_refusal(error: BaseException | None) -> bool:
    """How mirrors answer for what they lack, without the hub's header that gives the reason."""
    refusals = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    return isinstance(error, HfHubHTTPError) and error.response.status_code in refusals
