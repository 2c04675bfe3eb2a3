"""`python -m ulna`."""

from ulna.cli import main

if __name__ == "__main__":
    main()
