"""Turn a reply's tokens into text as they come, and find its stop strings."""

from collections.abc import Sequence
from functools import partial

from tokenizers import Tokenizer

from mtp_engine.server.messages import TextOptions

BROKEN = "\ufffd"
"""What a tokenizer makes of part of a character."""
_LEAD_TOKENS = 8


class ReplyText:
    """An incremental detokenizer. It holds back partial characters and partial stop strings."""

    def __init__(
        self, tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int], min_tokens: int
    ) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=options.skip_special_tokens)
        self._stops, self._min_tokens = options.stop, min_tokens
        # A token's text depends on those before it, so a window of the last few is decoded.
        self._window = list(prompt[-_LEAD_TOKENS:]) if options.continues_prompt else []
        while BROKEN in self._decode(self._window):
            del self._window[0]
        self._settled = len(self._window)
        """The window's tokens up to the latest end of a character."""
        self._seen = len(self._decode(self._window))
        """The window's characters that are accounted for."""
        self._held = ""
        self._stopped = False
        self.offsets = [0]
        """Where the text of each token begins, the next one included."""

    def add(self, token: int) -> bool:
        """Take the next token, and return whether it completes a stop string."""
        new = self._characters(token)
        known = len(self._held)
        self._held += new
        self.offsets.append(self.offsets[-1] + len(new))
        if self._stops and len(self.offsets) - 1 > self._min_tokens:
            found = [
                (start + len(stop), start)
                for stop in self._stops
                if (start := self._held.find(stop, max(known - len(stop) + 1, 0))) >= 0
            ]
            if found:
                self._held, self._stopped = self._held[: min(found)[1]], True
        return self._stopped

    def take(self, *, is_last: bool) -> str:
        """Return the text that has become final since the last call."""
        if is_last:
            return self._held + ("" if self._stopped else self._decode(self._window)[self._seen :])
        cut = min(
            (partial_match(self._held, stop) for stop in self._stops), default=len(self._held)
        )
        text, self._held = self._held[:cut], self._held[cut:]
        return text

    def _characters(self, token: int) -> str:
        self._window.append(token)
        text: str = self._decode(self._window)
        new = text.rstrip(BROKEN)[self._seen :]
        self._seen += len(new)
        if new and not text.endswith(BROKEN):
            del self._window[: self._settled]
            self._settled, self._seen = len(self._window), len(self._decode(self._window))
        return new


def partial_match(text: str, stop: str) -> int:
    """Find the start of the longest suffix of `text` that is a prefix of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
