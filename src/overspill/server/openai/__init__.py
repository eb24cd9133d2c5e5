"""The OpenAI API, with the common extensions of vLLM and llama-server."""
