"""Constrained decoding: llguidance tells which tokens a grammar allows, at each node of a proposal."""

from specstream_jax.api.grammar.compiler import Grammar, Grammars, needs_grammar

__all__ = ["Grammar", "Grammars", "needs_grammar"]
