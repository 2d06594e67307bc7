"""The path of each file in a submission."""

from dataclasses import dataclass
from pathlib import Path

from loadgen_harness.benchmarks import Round

DIVISIONS = ("closed", "open", "network")

README = "README.md"

PERFORMANCE = Path("performance", "run_1")
ACCURACY = Path("accuracy")
VERDICT_FILES = {
    "TEST01": "verify_accuracy.txt",
    "TEST06": "verify_accuracy.txt",
    "TEST07": "verify_accuracy.txt",
    "TEST09": "verify_output_len.txt",
}


@dataclass(frozen=True, slots=True)
class SubmitterPaths:
    root: Path
    round: Round
    division: str
    name: str

    @property
    def folder(self) -> Path:
        return self.root / self.division / self.name

    @property
    def results(self) -> Path:
        return self.folder / "results"

    @property
    def systems(self) -> Path:
        return self.folder / "systems"

    @property
    def source(self) -> Path:
        return self.folder / self.round.source_folder

    @property
    def documentation(self) -> Path:
        return self.folder / "documentation"

    @property
    def model_mapping(self) -> Path:
        return self.folder / "model_mapping.json"

    def system_json(self, system: str) -> Path:
        return self.systems / f"{system}.json"

    def definition(self, benchmark: str) -> Path:
        """Return the file that defines a benchmark which is neither MLPerf's nor bundled."""
        return self.source / benchmark / "benchmark.toml"


@dataclass(frozen=True, slots=True)
class ResultPaths:
    """The paths of one result. `system`, `benchmark` and `scenario` are folder names."""

    submitter: SubmitterPaths
    system: str
    benchmark: str
    scenario: str

    @property
    def folder(self) -> Path:
        return self._under("results")

    @property
    def performance(self) -> Path:
        return self.folder / PERFORMANCE

    @property
    def accuracy(self) -> Path:
        return self.folder / ACCURACY

    @property
    def power(self) -> Path:
        return self.performance.with_name("power")

    @property
    def measurements(self) -> Path:
        """The folder of the measurements JSON, user.conf and README.md."""
        return self._under("measurements") if self.submitter.round.split_tree else self.folder

    @property
    def measurements_json(self) -> Path:
        name = self.system if self.submitter.round.split_tree else "measurements"
        return self.measurements / f"{name}.json"

    def compliance(self, test: str) -> Path:
        split = self.submitter.round.split_tree
        return (self._under("compliance") if split else self.folder) / test

    def _under(self, top: str) -> Path:
        return self.submitter.folder.joinpath(top, self.system, self.benchmark, self.scenario)
