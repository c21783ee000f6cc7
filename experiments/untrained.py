"""Save a network with its initial weights, as a control that shows what pretraining adds."""

from pathlib import Path

from tabjepa.model.checkpoint import save_checkpoint
from tabjepa.model.checkpoint_config import locate_checkpoint, read_checkpoint_config
from tabjepa.model.interface import initialize_network
from tabjepa.storage import Location


def save_untrained_checkpoint(checkpoint: str | Path, output_directory: Path) -> Path:
    """Save the architecture of `checkpoint` with the initial weights of seed 0, and return the new directory."""
    settings = read_checkpoint_config(locate_checkpoint(checkpoint)).model
    checkpoint_directory = output_directory / "_untrained"
    weights = initialize_network(settings, seed=0).state_dict()
    save_checkpoint(Location.from_address(checkpoint_directory), settings, weights, training={})
    return checkpoint_directory
