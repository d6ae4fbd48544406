"""The benchmark beside nginx and LiteLLM."""
