import pytest


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    """Return a function that writes text or bytes to a temporary file and returns its path."""
    directory = tmp_path_factory.mktemp("tables")

    def write_content(content, name="table.csv"):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return directory / name

    return write_content
