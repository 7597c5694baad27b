"""The prompts of Ollama's models, as Jinja. Ollama writes them from templates in Go's syntax, or in code of its own."""
