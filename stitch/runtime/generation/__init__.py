"""Text generation on a compiled decoder. docs/generation.md has a map of this package."""

from stitch.runtime.generation.causal_lm import CausalLM

__all__ = ["CausalLM"]
