"""Progress bars for slow inference."""

from collections.abc import Collection, Iterable

from tqdm import tqdm

DELAY_SECONDS = 10
REFRESH_SECONDS = 5


def track_progress[Item](items: Collection[Item], description: str) -> Iterable[Item]:
    """Iterate over `items`, and show a progress bar on stderr once that has taken `DELAY_SECONDS`."""
    return tqdm(items, f"tabjepa: {description}", delay=DELAY_SECONDS, mininterval=REFRESH_SECONDS, leave=False)
