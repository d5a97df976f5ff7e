import pytest

from tests.server.serving import THINKING, coder_model, scripted, serving


@pytest.fixture(scope="session")
def coder(tmp_path_factory):
    return coder_model(tmp_path_factory.mktemp("server") / "coder.gguf")


@pytest.fixture(scope="session")
def client(coder):
    with serving(coder, "-c", 1024, "-np", 16, "--alias", "tiny,small") as client:
        yield client


@pytest.fixture(scope="session")
def thinker(coder):
    with serving(coder, "-c", 1024, "--chat-template", THINKING) as client:
        yield client


@pytest.fixture(scope="session")
def agent(coder):
    """A scripted model whose prompt opens its thinking, unless that is turned off."""
    with scripted(coder, "-c", 4096, "--chat-template", THINKING) as client:
        yield client
