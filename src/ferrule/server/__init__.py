"""The HTTP server: the OpenAI, Ollama and Anthropic APIs over one request type."""
