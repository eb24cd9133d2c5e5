"""Formats tokens for responses."""

from overspill.engine.client import EngineClient
from overspill.engine.outputs import SampledToken
from overspill.server.json_response import JsonObject


class TokenFormatter:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def get_piece(self, token_id: int) -> bytes:
        """Return a token's bytes, or the text of a control token that adds none to a reply."""
        hidden_texts = self._engine.model_info.hidden_token_texts
        return self._engine.token_bytes(token_id) or hidden_texts.get(token_id, "").encode()

    def get_text(self, token_id: int) -> str:
        """Escape incomplete UTF-8 sequences. The result may be a dictionary key, so such tokens must stay distinct."""
        return self.get_piece(token_id).decode(errors="backslashreplace")

    def format_logprobs(self, token: SampledToken) -> JsonObject:
        """Return a token's log-probabilities, in the form that chat completions and Ollama share."""
        top_logprobs = [self._format_entry(token_id, logprob) for token_id, logprob in token.top_logprobs.items()]
        return self._format_entry(token.token_id, token.logprob) | {"top_logprobs": top_logprobs}

    def _format_entry(self, token_id: int, logprob: float) -> JsonObject:
        token_bytes = self._engine.token_bytes(token_id)
        return {"token": token_bytes.decode(errors="replace"), "logprob": logprob, "bytes": list(token_bytes)}
