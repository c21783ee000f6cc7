"""The entry point of `python -m tabjepa`."""

from tabjepa.cli import main

if __name__ == "__main__":
    main()
