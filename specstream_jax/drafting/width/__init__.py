"""Width control: how many tokens of each request a round verifies."""

from specstream_jax.drafting.width.choices import Widths, width_choices
from specstream_jax.drafting.width.controller import Load, Measurement, WidthController

__all__ = ["Load", "Measurement", "WidthController", "Widths", "width_choices"]
