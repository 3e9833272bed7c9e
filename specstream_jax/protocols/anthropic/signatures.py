"""A thinking block's signature. It proves nothing here, but carries the thought where the block omits it."""

import base64

SHOWN = "specstream.1"  # the number is the format's version
_OMITTED = f"{SHOWN}."


def holding(thought: str) -> str:
    return _OMITTED + base64.b64encode(thought.encode()).decode()


def thought_in(signature: object, name: str) -> str:
    """Empty for another server's signature."""
    if not isinstance(signature, str) or not signature.startswith(_OMITTED):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_OMITTED), validate=True).decode()
    except ValueError:
        raise ValueError(f"{name} is damaged. Send the thinking block back as it came, or leave it out.") from None
