import os

# These tests share the card with torch and with processes that they start. JAX would take most of it at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
