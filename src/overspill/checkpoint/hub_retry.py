"""Retries the Hub requests that precede a download."""

import time
from collections.abc import Callable

import httpx2
from huggingface_hub.errors import HfHubHTTPError

REQUEST_TIMEOUT_S = 20
RETRY_DELAYS_S = (1.0, 2.0, 4.0, 8.0)
_MAX_DELAY_S = 60
_TRANSIENT_STATUS_CODES = (429, 500, 502, 503, 504)
# A failure to connect is not listed: it usually means that there is no network, which is reported at once.
_INTERRUPTED_RESPONSE_ERRORS = (httpx2.ReadError, httpx2.ReadTimeout, httpx2.RemoteProtocolError)


def call_with_retries[Result](send_request: Callable[[], Result]) -> Result:
    """Retry transient failures after each of `RETRY_DELAYS_S`, or after the delay in the response's Retry-After."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return send_request()
        except _INTERRUPTED_RESPONSE_ERRORS:
            pass
        except HfHubHTTPError as error:
            if error.response.status_code not in _TRANSIENT_STATUS_CODES:
                raise
            retry_after = error.response.headers.get("Retry-After", "")
            if retry_after.isdecimal():
                delay_s = min(float(retry_after), _MAX_DELAY_S)
        time.sleep(delay_s)
    return send_request()
