"""`specstream tune`: finds the launch settings and the size of transfer batch that are fastest on this card."""
