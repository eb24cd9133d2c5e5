"""Lets a middleware pass on an ASGI message that it has already received."""

from starlette.types import Message, Receive


def prepend_message(message: Message, receive: Receive) -> Receive:
    """Return a `receive` function that returns `message` first, and then the messages of `receive`."""
    unread_messages = [message]

    async def receive_with_replay() -> Message:
        return unread_messages.pop() if unread_messages else await receive()

    return receive_with_replay
