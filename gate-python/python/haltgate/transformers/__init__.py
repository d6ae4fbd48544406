"""Gated `generate` for Hugging Face transformers, with a permit for each row of a batch."""

from haltgate.transformers._generate import generate
from haltgate.transformers._rows import Completion

__all__ = ["Completion", "generate"]
