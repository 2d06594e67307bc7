"""The findings that checks report, with their levels and rules."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from submission_checker.keys import masked


class Level(StrEnum):
    ERROR = "error"
    SUSPICIOUS = "suspicious"
    NOT_CHECKED = "not checked"


class Rule(StrEnum):
    """The rule names that reports show. The manual explains each."""

    NO_RESULTS = "no-results"
    LAYOUT = "layout"
    MISSING_FILE = "missing-file"
    UNREADABLE_FILE = "unreadable-file"
    BENCHMARK = "benchmark"
    SCENARIO = "scenario"
    SYSTEM = "system"
    MEASUREMENTS = "measurements"
    USER_CONF = "user-conf"
    LOADGEN_VERSION = "loadgen-version"
    LOADGEN_ERRORS = "loadgen-errors"
    SEEDS = "seeds"
    MODE = "mode"
    SETTINGS = "settings"
    VALIDITY = "validity"
    DURATION = "duration"
    SAMPLE_COUNT = "sample-count"
    QUERY_COUNT = "query-count"
    LATENCY = "latency"
    RESULT = "result"
    SUMMARY = "summary"
    ACCURACY = "accuracy"
    OUTPUT_LENGTH = "output-length"
    ACCURACY_LOG = "accuracy-log"
    HASH = "hash"
    TRUNCATION = "truncation"
    COMPLIANCE = "compliance"
    COMPLIANCE_LOG = "compliance-log"
    POWER = "power"
    SECRET = "secret"
    ENDPOINTS = "endpoints"
    STEADY_STATE = "steady-state"


@dataclass(frozen=True, slots=True)
class CheckFinding:
    level: Level
    rule: Rule
    path: Path
    found: str
    expected: str
    remedy: str

    def fails(self, strict: bool) -> bool:
        return self.level is Level.ERROR or (strict and self.level is Level.SUSPICIOUS)


@dataclass(slots=True)
class Findings:
    """The findings for one part of a tree: a submitter, a system, a benchmark or a result."""

    items: list[CheckFinding] = field(default_factory=list)
    """Its own findings, after those of the parts above it."""
    in_tree: list[CheckFinding] = field(default_factory=list)
    """Every finding in the tree, once each. All the parts share this list."""

    def below(self) -> "Findings":
        """Start the findings of a folder within this part."""
        return Findings(list(self.items), self.in_tree)

    def add(
        self, level: Level, rule: Rule, path: Path, found: str, expected: str, remedy: str
    ) -> None:
        self.items.append(CheckFinding(level, rule, path, masked(found), expected, remedy))
        self.in_tree.append(self.items[-1])

    def error(self, rule: Rule, path: Path, found: str, expected: str, remedy: str) -> None:
        self.add(Level.ERROR, rule, path, found, expected, remedy)

    def suspicious(self, rule: Rule, path: Path, found: str, expected: str, remedy: str) -> None:
        self.add(Level.SUSPICIOUS, rule, path, found, expected, remedy)

    def not_checked(self, rule: Rule, path: Path, what: str) -> None:
        self.add(Level.NOT_CHECKED, rule, path, what, "", "Check it with the official checker")


def quoted(value: object) -> str:
    """Quote a value from a user's file, shortened to fit a message."""
    text = masked(repr(value))
    return text if len(text) <= 100 else f"{text[:97]}..."


def printable(text: str) -> str:
    """Escape the characters that a terminal, XML or a CI log would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
