"""Every option, declared once. The Python API, the command line and docs/options.md all read these dataclasses."""
