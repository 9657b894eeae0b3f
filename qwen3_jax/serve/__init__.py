"""An HTTP server around an `LLM`. It needs the `serve` extra. Start reading at `app.py`.

`service/` runs requests, and `http/` carries them. Each other folder translates one protocol to that service.
Batch jobs use OpenAI's fields and shapes without the extra, so those must not import FastAPI.
"""
