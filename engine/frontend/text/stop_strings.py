"""Finds stop strings in a growing text, at a cost for each character that does not depend on them."""

from collections import deque
from collections.abc import Iterable

START = 0


class StopStrings:
    """An Aho-Corasick automaton, which all choices of a request share.

    A state is the longest end of the text so far that begins a stop string.
    """

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self._next: list[dict[str, int]] = [{}]
        self._lengths = [0]
        self._matches: dict[int, str] = {}  # the longest stop string that a state ends with
        for stop in stops:
            self._add(stop)
        self._fallbacks = [START] * len(self._next)  # the longest shorter state that each one ends with
        self._link()

    def held_length(self, state: int) -> int:
        """Returns how many of the text's last characters may turn out to begin a stop string."""
        return self._lengths[state]

    def scan(self, state: int, text: str) -> tuple[int, tuple[int, str] | None]:
        """Returns the state after `text`, and (end index, stop string) for the first one that ends in it."""
        if not self._matches:
            return state, None
        found = None
        for end, character in enumerate(text, 1):
            state = self._step(state, character)
            if found is None and state in self._matches:
                found = (end, self._matches[state])
        return state, found

    def _add(self, stop: str) -> None:
        state = START
        for length, character in enumerate(stop, 1):
            state = self._next[state].setdefault(character, len(self._next))
            if state == len(self._next):
                self._next.append({})
                self._lengths.append(length)
        self._matches[state] = stop

    def _link(self) -> None:
        shortest_first = deque(self._next[START].values())
        while shortest_first:
            parent = shortest_first.popleft()
            for character, state in self._next[parent].items():
                fallback = self._step(self._fallbacks[parent], character)
                self._fallbacks[state] = fallback
                if fallback in self._matches:
                    self._matches.setdefault(state, self._matches[fallback])
                shortest_first.append(state)

    def _step(self, state: int, character: str) -> int:
        while state != START and character not in self._next[state]:
            state = self._fallbacks[state]
        return self._next[state].get(character, START)
