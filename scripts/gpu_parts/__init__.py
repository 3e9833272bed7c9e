"""The parts of gpu_check.py that `specstream doctor` does not have. Without a GPU each runs a small form."""
