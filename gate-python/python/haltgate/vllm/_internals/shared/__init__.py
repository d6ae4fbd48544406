"""What both processes rely on: their messages to each other, and the release of vLLM."""
