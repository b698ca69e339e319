"""`python -m laggard`."""

from laggard.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
