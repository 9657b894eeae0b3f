"""Answers that follow a schema, a pattern or a list, through llguidance. Start reading at `constraint.py`."""
