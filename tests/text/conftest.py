import pytest

from ferrule.text.tokenizer import Tokenizer
from tests.support.sentencepiece import write_sentencepiece


@pytest.fixture(scope="session")
def byte_level(smollm):
    return Tokenizer(smollm)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return Tokenizer(write_sentencepiece(tmp_path_factory.mktemp("sp"), ["[ARGS]"], ["<think>"]))


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
