import pytest

from tests.chat.chat_models import GRANITE_3_1, SMOLLM2, ChatModel
from tests.support.vocabularies import load_tokenizers


@pytest.fixture(scope="session")
def model(request, peer_source):
    """The `ChatModel` of the template that `parametrize_models` names. Most are in llama.cpp's source tree."""
    if request.param in (GRANITE_3_1, SMOLLM2):
        tokenizer, _ = load_tokenizers(request.param)
        return ChatModel(request.param, tokenizer.chat_template)
    template_path = peer_source / "models" / "templates" / f"{request.param}.jinja"
    return ChatModel(request.param, template_path.read_text("utf-8"))
