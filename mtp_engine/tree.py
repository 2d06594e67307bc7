"""Draft a tree: the nodes that promise the most tokens for the time that a step will take.

A node's chance is that of the target accepting the whole path to it. The chances of a step's nodes
sum to the drafts that it can expect to keep, so the likeliest nodes always make the best tree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mtp_engine import lookup
from mtp_engine.runner import DraftHead, HostRunner, PassCosts, Span
from mtp_engine.speculation import Drafts, catch_up, room_for_drafts
from mtp_engine.types import Floats
from mtp_engine.work import Work

DEFAULT_NODES = 16

# Fitted to the shipped head on a separate set of model-written prompts. They affect only speed.
_TEMPERATURE = 0.8
"""At this temperature the head's probabilities are about the chances of a greedy match."""
_HEAD_SHARE = 0.96
"""What is left after the tokens that the head cannot guess."""
_COPY_SHARES = {1: 0.02, 2: 0.14, 3: 0.34, 5: 0.36, 8: 0.82}
"""By the length of prompt lookup's match: the share of a node's chance that its guess takes."""
_BEST_CHILD = 0.6
"""The share of a node's chance that its likeliest child is expected to have."""
_LEAST_CHANCE = 0.03


@dataclass(slots=True, eq=False)
class _Node:
    token: int
    parent: "_Node | None"
    text: str
    """The text up to here, as prompt lookup reads it. Empty without that."""
    depth: int = 0
    chance: float = 0.0
    children: dict[int, "_Node"] = field(default_factory=dict)
    state: Floats | None = None
    """The head's state, once it has read this node."""


class _Tree:
    """One sequence's candidates. The root is the token that was sampled last."""

    def __init__(self, work: Work, most_depth: int, look_up: bool) -> None:
        self.work, self.room = work, room_for_drafts(work)
        self.most_depth = min(most_depth, self.room)
        tokens = work.track.tokens
        self.root = _Node(tokens[-1], None, lookup.as_text(tokens) if look_up else "", chance=1.0)
        self.read: list[_Node] = []
        """The nodes below the root that the head has read, in the order of their cache slots."""
        self._guesses: dict[_Node, dict[int, float]] = {}
        self._weigh(self.root)

    def add_guesses(self, node: _Node, head: DraftHead, output: int, state: Floats) -> None:
        sampler = self.work.track.sampler
        temperature = max(0 if sampler.is_greedy else sampler.params.temperature, _TEMPERATURE)
        node.state = state.copy()
        self._guesses[node] = head.guesses(output, temperature, _LEAST_CHANCE / node.chance)
        self._weigh(node)

    def _weigh(self, node: _Node) -> None:
        """Divide a node's chance among its children, adding those that are likely enough."""
        if node.depth == self.most_depth:
            return
        length, copy = lookup.next_token(node.text, _COPY_SHARES)
        copy_share = _COPY_SHARES.get(length, 0.0)
        rest = (1 - copy_share) * _HEAD_SHARE
        shares = {token: rest * p for token, p in self._guesses.get(node, {}).items()}
        if length:
            unread = 0 if node in self._guesses else rest * _BEST_CHILD / 2
            shares[copy] = shares.get(copy, unread) + copy_share
        for token, share in shares.items():
            if token not in node.children and node.chance * share >= _LEAST_CHANCE:
                text = node.text and node.text + chr(token)
                node.children[token] = _Node(token, node, text, node.depth + 1)
            if child := node.children.get(token):
                child.chance = node.chance * share
                self._weigh(child)

    def likeliest(self) -> list[_Node]:
        """Return as many candidates as there is room for. A parent precedes its children."""
        nodes = list(self.root.children.values())
        for node in nodes:
            nodes += node.children.values()
        return sorted(nodes, key=lambda node: -node.chance)[: self.room]

    def head_span(self, nodes: list[_Node]) -> Span:
        """Give nodes the head's next cache slots, which the next catch-up overwrites."""
        first = len(self.read)
        self.read += nodes
        masks = _as_drafts(self.root, self.read).masks()[1 + first :]
        tokens = [node.token for node in nodes]
        return Span(tokens, self.work.track.cached + first, self.work.pages, len(nodes), masks)


def draft_count(nodes: int, costs: PassCosts, decoding: int, has_prefill: bool) -> int:
    """Return `nodes`, or 0 beside prefill and where even each sequence's best draft would lose."""
    pays = costs.of(2 * decoding) + costs.head < (1 + _BEST_CHILD) * costs.of(decoding)
    return nodes if pays and not has_prefill else 0


def propose(
    runner: HostRunner, plan: Sequence[Work], look_up: bool, most_depth: int, costs: PassCosts
) -> list[Drafts]:
    """Grow all sequences' trees, by one pass of the head at a time, while that pays."""
    trees = {i: _Tree(w, most_depth, look_up) for i, w in enumerate(plan) if room_for_drafts(w)}
    head, rows, spent = runner.head, sum(work.reads for work in plan), 0.0
    if head and trees:
        caught_up = (catch_up(head, tree.work, runner.capacity.rows) for tree in trees.values())
        spans, features = zip(*caught_up, strict=True)
        _, states = head.draft(spans, np.concatenate(features))
        for output, tree in enumerate(trees.values()):
            tree.add_guesses(tree.root, head, output, states[output])
    while True:
        spent += costs.head
        ranked = [(node, tree) for tree in trees.values() for node in tree.likeliest()]
        ranked.sort(key=lambda pair: -pair[0].chance)
        count, rate = _best_count([node.chance for node, _ in ranked], rows, spent, costs)
        row_price = rate * (costs.of(rows + count + 1) - costs.of(rows + count))
        frontier, gain = _frontier(ranked[:count], row_price)
        if head is None or gain <= rate * costs.head:
            break
        _expand(head, frontier)
    chosen = {node for node, _ in ranked[:count]}
    drafts = {i: _as_drafts(t.root, list(_depth_first(t.root, chosen))) for i, t in trees.items()}
    return [drafts.get(index, Drafts.chain([])) for index in range(len(plan))]


def _best_count(
    chances: list[float], rows: int, spent: float, costs: PassCosts
) -> tuple[int, float]:
    """Return how many nodes give the most tokens for their cost, and that ratio."""
    tokens = float(rows)
    best = 0, tokens / (spent + costs.of(rows))
    for count, chance in enumerate(chances, start=1):
        tokens += chance
        if (rate := tokens / (spent + costs.of(rows + count))) > best[1]:
            best = count, rate
    return best


def _frontier(
    chosen: list[tuple[_Node, _Tree]], row_price: float
) -> tuple[dict[_Tree, list[_Node]], float]:
    """Find the nodes that the head can usefully read next, and the tokens that this may gain."""
    frontier: dict[_Tree, list[_Node]] = {}
    total = 0.0
    for node, tree in chosen:
        assert node.parent is not None
        gain = node.chance * _BEST_CHILD - max(row_price, _LEAST_CHANCE)
        is_next = node.state is None and node.parent.state is not None
        has_slot = len(tree.read) + len(frontier.get(tree, ())) < tree.room
        if gain > 0 and is_next and has_slot and node.depth < tree.most_depth:
            frontier.setdefault(tree, []).append(node)
            total += gain
    return frontier, total


def _expand(head: DraftHead, frontier: dict[_Tree, list[_Node]]) -> None:
    pairs = [(tree, node) for tree, nodes in frontier.items() for node in nodes]
    spans = [tree.head_span(nodes) for tree, nodes in frontier.items()]
    _, states = head.chain(spans, np.array([node.parent.state for _, node in pairs if node.parent]))
    for output, (tree, node) in enumerate(pairs):
        tree.add_guesses(node, head, output, states[output])


def _depth_first(node: _Node, chosen: set[_Node]) -> Iterator[_Node]:
    """Put the likeliest path first, so that its cache entries need not move if it is accepted."""
    for child in sorted(node.children.values(), key=lambda child: -child.chance):
        if child in chosen:
            yield child
            yield from _depth_first(child, chosen)


def _as_drafts(root: _Node, nodes: list[_Node]) -> Drafts:
    rows: dict[_Node | None, int] = {node: row for row, node in enumerate([root, *nodes])}
    return Drafts([node.token for node in nodes], [rows[node.parent] for node in nodes])
