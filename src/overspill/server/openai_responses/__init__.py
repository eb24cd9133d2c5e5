"""OpenAI's Responses API, without stored state. It shares its credentials and errors with `openai`."""
