import pytest

from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support.accuracy import TINY


@pytest.fixture(scope="session")
def metadata():
    return open_gguf(TINY).metadata


@pytest.fixture(scope="session")
def tokenizer(metadata):
    return Tokenizer.from_metadata(metadata)
