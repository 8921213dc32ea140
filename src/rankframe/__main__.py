"""`python -m rankframe` runs the command."""

from rankframe.cli import main

if __name__ == "__main__":
    main()
