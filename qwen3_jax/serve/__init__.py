"""An OpenAI-compatible HTTP server around an `LLM`. It needs the `serve` extra. Start reading at `app.py`."""
