"""Checks of the machine, for `specstream doctor` and `make gpu-check`."""
