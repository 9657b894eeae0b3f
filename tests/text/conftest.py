from tests.text.common import llm, one_chunk_width, toy_folder, unshared_llm  # noqa: F401
