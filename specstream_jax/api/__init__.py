"""A loaded model as Python programs and the commands use it."""
