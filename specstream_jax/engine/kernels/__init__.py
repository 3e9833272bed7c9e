"""The kernels on this card: whether they can be trusted, and the settings that `specstream tune` found for them."""
