"""The draft in another process: beside the target on its GPUs, or on another machine."""
