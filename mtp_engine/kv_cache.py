"""Allocate the KV cache's pages by number, and find cached ones. The runner owns their memory."""

import heapq
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import takewhile


class PageKeys:
    """The prefix cache's keys for one sequence: hashes of its salt and of all tokens so far.

    A draft head's entry for a position depends on the next token too. With a head, `lookahead` is
    therefore 1, and a page's key also covers the first token of the next page.
    """

    def __init__(self, salt: str, page_size: int, lookahead: int) -> None:
        self._page_size, self._lookahead = page_size, lookahead
        self._last = blake2b(salt.encode(errors="surrogatepass"), person=b"salt").digest()
        self._keys: list[bytes] = []

    def between(self, tokens: Sequence[int], first_page: int, positions: int) -> list[bytes]:
        """Return the keys from `first_page` on, of the whole pages in the first `positions`."""
        size = self._page_size
        count = min(positions, len(tokens) - self._lookahead) // size
        for start in range(len(self._keys) * size, count * size, size):
            content = array("q", tokens[start : start + size + self._lookahead]).tobytes()
            self._last = blake2b(self._last + content, digest_size=16).digest()
            self._keys.append(self._last)
        return self._keys[first_page:count]


class PagePool:
    """A page belongs to one sequence, unless that has published it in the prefix cache.

    A published page that no sequence holds counts as free. It keeps its content until no other
    page is left, and then the least recently used goes first.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self._pages, self.page_size = pages, page_size
        self._untouched = 0
        self._returned: list[int] = []  # a heap: low pages first keeps resident memory small
        self._holders: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """The published pages that no sequence holds, least recently used first."""

    @property
    def free(self) -> int:
        return self._pages - len(self._holders)

    @property
    def usage(self) -> float:
        return 1 - self.free / self._pages

    def can_hold(self, slots: int, cached: Sequence[int] = ()) -> bool:
        """Return whether a new page table that begins with `cached` can grow to `slots`."""
        return slots <= (self.free + sum(page in self._holders for page in cached)) * self.page_size

    def grow(self, table: list[int], slots: int) -> bool:
        """Extend a page table to hold `slots` positions, or leave it alone and return False."""
        missing = -(-slots // self.page_size) - len(table)
        if missing > self.free:
            return False
        for _ in range(missing):
            self.hold(table, [self._empty_page()])
        return True

    def hold(self, table: list[int], pages: Iterable[int]) -> None:
        for page in pages:
            table.append(page)
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, table: list[int]) -> None:
        """Empty a table from its end, so that a prefix is evicted after what follows it."""
        while table:
            page = table.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._returned, page)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the published pages for `keys`, up to the first that has none."""
        return [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]

    def publish(self, page: int, key: bytes) -> None:
        """Put a held page in the prefix cache, in place of any older one with the same key."""
        if key in self._by_key:
            self._evict(self._by_key[key])
        self._by_key[key], self._key_of[page] = page, key

    def evict_all(self) -> None:
        for page in list(self._key_of):
            self._evict(page)

    def _evict(self, page: int) -> None:
        del self._by_key[self._key_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            heapq.heappush(self._returned, page)

    def _empty_page(self) -> int:
        if not self._returned:
            if self._untouched < self._pages:
                self._untouched += 1
                return self._untouched - 1
            self._evict(next(iter(self._idle)))
        return heapq.heappop(self._returned)
