"""One progress bar for a download, where the hub's client would draw three and leave them open."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ALL_BYTES = "huggingface_hub.snapshot_download"  # the client's name for the bar that sums up the files


@contextmanager
def download_bar(title: str | None = None) -> Iterator[Any]:
    """Yields a `tqdm_class`, which shows nothing without a title. The hub's own switches still turn it off."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """A bar that is shown only if it is the one for all files."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            is_shown = title and options.get("name") == _ALL_BYTES
            options |= {"desc": title} if is_shown else {"disable": True}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            bars.callback(self.close)

        def set_description(self, *arguments: Any, **options: Any) -> None:
            """The title stays."""

    with ExitStack() as bars:
        yield Bar
