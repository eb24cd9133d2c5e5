"""The tokenizer's endpoints, which accept the fields of both vLLM and llama-server."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from overspill.server.errors import ApiError
from overspill.server.generation_request import GenerationRequest
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject, make_json_response, make_lazy_json_response
from overspill.server.middleware.request_context import get_request_context
from overspill.server.openai.requests import ChatCompletionBody, ChatMessageBody
from overspill.server.request_body import MAX_MESSAGE_COUNT, RequestBody, get_first_not_none


class TokenizeBody(ChatCompletionBody):
    """The body of POST /tokenize. It has `prompt`, `content`, or `messages` with the other fields of a chat."""

    messages: list[ChatMessageBody] = Field([], max_length=MAX_MESSAGE_COUNT)
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    content: str | None = None  # llama-server's names for those three.
    add_special: bool | None = None
    with_pieces: bool | None = None

    def to_generation_request(self) -> GenerationRequest:
        prompts = [prompt for prompt in (self.prompt, self.content, self.messages or None) if prompt is not None]
        if len(prompts) != 1:
            raise ApiError(400, "the body must have exactly one of prompt, content and messages")
        if self.messages:
            return super().to_generation_request()
        return GenerationRequest(prompts=prompts, is_chat=False, sampling_params={})

    @property
    def adds_bos(self) -> bool:
        """The default is each server's own: true for vLLM's `prompt`, and false for llama-server's `content`."""
        return bool(get_first_not_none(self.add_special_tokens, self.add_special, self.content is None))


class DetokenizeBody(RequestBody):
    tokens: list[int]


def build_tokenization_router(service: GenerationService) -> APIRouter:
    """The docstrings of the endpoints appear in /openapi.json."""
    router = APIRouter()

    def format_piece(token_id: int) -> JsonObject:
        piece = service.token_formatter.get_piece(token_id)
        try:
            return {"id": token_id, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token_id, "piece": list(piece)}

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Response:
        """Return the token ids of a text or a chat, which may be longer than the context."""
        context = get_request_context(request.scope)
        token_ids = await service.encode_prompt(body.to_generation_request(), context, add_bos=body.adds_bos)
        result: JsonObject = {"count": len(token_ids), "max_model_len": service.engine.context}
        result["tokens"] = map(format_piece, token_ids) if body.with_pieces else token_ids
        if body.return_token_strs:
            result["token_strs"] = map(service.token_formatter.get_text, token_ids)
        return await make_lazy_json_response(result)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Response:
        """Return the text of token ids, including control tokens."""
        text = await service.decode_prompt(body.tokens, get_request_context(request.scope))
        return await make_lazy_json_response({"prompt": text, "content": text})

    @router.get("/tokenizer_info")
    async def get_tokenizer_info() -> Response:
        """Return the special tokens and the chat template, as tokenizer_config.json names them."""
        info = service.engine.model_info
        special_tokens = {"bos_token": None, "eos_token": None, **info.special_tokens_map}
        details = {"vocab_size": info.vocab_size, "model_max_length": service.engine.context}
        return make_json_response({**special_tokens, **details, "chat_template": info.chat_template})

    return router
