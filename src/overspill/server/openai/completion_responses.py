"""Formats the responses of /v1/completions."""

import codecs
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import override

from overspill.engine.outputs import OutputDelta, Reply, SampledToken
from overspill.server.generation import Generation
from overspill.server.generation_service import GenerationService
from overspill.server.json_response import JsonObject
from overspill.server.openai.requests import CompletionBody
from overspill.server.openai.responses import ArrayFactory, ResponseBuilder, TokenIteratorFactory


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl-"
    response_object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(
        self, service: GenerationService, generation: Generation, body: CompletionBody, echoed_prompts: Sequence[str]
    ) -> None:
        """`echoed_prompts` has the text of each prompt, or nothing without `echo`."""
        super().__init__(service, generation, body, includes_logprobs=body.logprobs is not None)
        self._echoed_prompts = echoed_prompts
        self._scores_prompt = body.scores_prompt

    @override
    def _format_reply(self, choice_index: int, reply: Reply) -> JsonObject:
        fields = self._format_stream_start(choice_index)
        fields["text"] += reply.text
        return fields

    @override
    def _format_stream_start(self, choice_index: int) -> JsonObject:
        fields: JsonObject = {"text": self._get_echoed_prompt(choice_index)}
        if self._returns_token_ids:
            fields["prompt_token_ids"] = self._handles[choice_index].prompt_token_ids
        return fields

    @override
    def _format_delta(self, choice_index: int, delta: OutputDelta) -> JsonObject:
        return {"text": delta.text}

    @override
    def _format_logprobs(self, iterate_tokens: TokenIteratorFactory, make_array: ArrayFactory) -> JsonObject:
        return {
            "tokens": make_array(
                self._service.token_formatter.get_text(token.token_id) for _, token in iterate_tokens()
            ),
            "token_logprobs": make_array(_get_logprob(token) for _, token in iterate_tokens()),
            "top_logprobs": make_array(self._format_top_logprobs(token) for _, token in iterate_tokens()),
            "text_offset": make_array(text_offset for text_offset, _ in iterate_tokens()),
        }

    @override
    def _format_reply_logprobs(self, choice_index: int) -> JsonObject | None:
        if self._scores_prompt:
            return self._format_logprobs(partial(self._iterate_echoed_tokens, choice_index), iter)
        visible_tokens = self._handles[choice_index].output.iterate_visible_tokens()
        has_tokens = next(visible_tokens, None) is not None
        return super()._format_reply_logprobs(choice_index) if has_tokens else None

    def _iterate_echoed_tokens(self, choice_index: int) -> Iterator[tuple[int, SampledToken]]:
        """Yield the prompt's tokens and then every generated one.

        The end token is included, because evaluation tools take the prompt's scores as all but the last.
        """
        handle = self._handles[choice_index]
        reply = self._replies[choice_index]
        prompt_length = len(self._get_echoed_prompt(choice_index))
        logprobs = chain([math.nan], reply.prompt_logprobs)
        top_logprobs = chain([{}], reply.prompt_top_logprobs, repeat({}))
        prompt_tokens = map(SampledToken, handle.prompt_token_ids, logprobs, top_logprobs)
        yield from self._add_prompt_offsets(prompt_tokens, self._get_echoed_prompt(choice_index))

        generated_tokens = handle.output.iterate_visible_tokens()
        for token_id, logprob in zip(reply.token_ids, reply.logprobs, strict=True):
            text_offset, token = next(generated_tokens, (len(reply.text), SampledToken(token_id, logprob, {})))
            yield prompt_length + text_offset, token

    def _add_prompt_offsets(self, tokens: Iterable[SampledToken], prompt: str) -> Iterator[tuple[int, SampledToken]]:
        """Text that the tokenizer added, such as BOS or a prefix space, does not advance the offset."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text_offset = 0
        for token in tokens:
            yield text_offset, token
            text = decoder.decode(self._service.token_formatter.get_piece(token.token_id))
            if text_offset == 0 and not prompt.startswith(text):
                text = text[1:] if text.startswith(" ") else ""
            text_offset = min(text_offset + len(text), len(prompt))

    def _get_echoed_prompt(self, choice_index: int) -> str:
        return self._echoed_prompts[choice_index // self._choices_per_prompt] if self._echoed_prompts else ""

    def _format_top_logprobs(self, token: SampledToken) -> dict[str, float] | None:
        """The sampled token is included even if it is not among the most likely ones."""
        if _get_logprob(token) is None:
            return None
        logprobs = {**token.top_logprobs, token.token_id: token.logprob}
        # Of two tokens with the same text, the more likely one is kept.
        entries = reversed(logprobs.items())
        by_text = {self._service.token_formatter.get_text(token_id): logprob for token_id, logprob in entries}
        return dict(reversed(by_text.items()))


def _get_logprob(token: SampledToken) -> float | None:
    """The first token of a prompt has none."""
    return None if math.isnan(token.logprob) else token.logprob
