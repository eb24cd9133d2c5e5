"""The HTTP server.

A request passes through these layers in order:

1. `http_server` and `http_connection` accept the connection and parse HTTP/1.1 within fixed limits.
2. `middleware` checks the Host header, the API key and the body size.
3. The routes of an `ApiProtocol`, such as `openai`, convert the body to a `GenerationRequest`.
4. `GenerationService` admits the request, submits it to an `EngineClient`, and returns a `Generation`.
5. The protocol formats its deltas, or the typed events of `reply_events`.
"""
