from tests.cli.conftest import folder, llm, run, toy_folder  # noqa: F401
