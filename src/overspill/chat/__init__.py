"""Chat on top of the tokenizer: templates, tool calls, reasoning, and constrained decoding.

`request_encoder` turns a conversation into prompt tokens and an `OutputFormat`. From that format, `grammar_compiler`
makes the matcher that constrains sampling, and `output_parser` splits the text into reasoning, content and tool calls.
"""
