"""Runs the command line, as `python -m fastols`."""

from fastols.cli import main

if __name__ == "__main__":
    main(prog_name="fastols")
