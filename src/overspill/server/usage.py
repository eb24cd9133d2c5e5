"""The token counts and durations of one API call."""

from dataclasses import dataclass

from overspill.engine.outputs import Reply


@dataclass
class Usage:
    """Sums over the call's replies. A prompt is counted once, however many choices it has."""

    reply_count: int = 0
    prompt_tokens: int = 0  # Including `cached_tokens`.
    cached_tokens: int = 0
    output_tokens: int = 0
    prefill_s: float = 0.0
    decode_s: float = 0.0  # From each reply's first token to its last.
    ttft_s: float = 0.0  # The longest.
    finish_reason: str = ""  # That of the last reply.

    @property
    def prefilled_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def prefill_tok_s(self) -> float:
        return self.prefilled_tokens / self.prefill_s if self.prefill_s else 0.0

    @property
    def decode_tok_s(self) -> float:
        return (self.output_tokens - self.reply_count) / self.decode_s if self.decode_s else 0.0

    def add_reply(self, reply: Reply, *, counts_prompt: bool) -> None:
        self.reply_count += 1
        self.output_tokens += len(reply.token_ids)
        self.ttft_s = max(self.ttft_s, reply.ttft_s)
        self.finish_reason = reply.finish_reason
        if reply.decode_tok_s:
            self.decode_s += (len(reply.token_ids) - 1) / reply.decode_tok_s
        if counts_prompt:
            self.prompt_tokens += reply.prompt_tokens
            self.cached_tokens += reply.cached_tokens
            if reply.prefill_tok_s:
                self.prefill_s += (reply.prompt_tokens - reply.cached_tokens) / reply.prefill_tok_s
