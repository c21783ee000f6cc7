"""Read the resource usage of the current process."""

import resource

MAXRSS_UNIT_BYTES = 1024  # on Linux


def get_peak_gigabytes() -> float:
    """Return the largest resident set size that this process has had, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT_BYTES / 1e9
