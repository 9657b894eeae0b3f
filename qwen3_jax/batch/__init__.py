"""A file of requests to a file of answers, which a later run completes. Start reading at `job.py`."""
