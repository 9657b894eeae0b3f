from tests.text.common import llm, toy_folder  # noqa: F401
