from tests.text.common import llm, toy_folder, unshared_llm  # noqa: F401
