"""`python -m bench STUDY`: measures the runs that are missing, then writes the tables and the figure."""

import dataclasses
import fnmatch
import inspect
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from matplotlib.figure import Figure

from bench.arguments import JsonFlag, collect_only_values, make_app
from bench.machine import describe_machine, get_versions
from bench.report import TINY_WARNING
from bench.studies.curriculum import CurriculumStudy
from bench.studies.es_vs_rl import EsVsRlStudy
from bench.studies.es_vs_rl_tuning import TuningStudy
from bench.studies.population import PopulationStudy
from bench.studies.results import ResultStore
from bench.studies.scaling import ScalingStudy
from bench.studies.strategies import StrategiesStudy
from bench.studies.study import Study

STUDIES: dict[str, type[Study]] = {
    "curriculum": CurriculumStudy,
    "scaling": ScalingStudy,
    "population": PopulationStudy,
    "strategies": StrategiesStudy,
    "es-vs-rl": EsVsRlStudy,
    "es-vs-rl-tuning": TuningStudy,
}
QUICK_RUN_COUNT = 2
INTERRUPTED_STATUS = 130


def _parse_count(text: str) -> int:
    """Also accepts scientific notation, such as 3e8."""
    if not (float(text) >= 1 and float(text).is_integer()):
        raise typer.BadParameter(f"expected an integer of at least 1, got {text}")
    return int(float(text))


def _make_count_option(name: str, default: int) -> inspect.Parameter:
    option = typer.Option(parser=_parse_count, metavar="N", help=f"{default:,} by default.")
    annotation: Any = Annotated[int | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def make_study_app(name: str) -> typer.Typer:
    """Returns the command of the study `name`, with `--runs` and an option for each of its fields."""
    study_class = STUDIES[name]

    def run_study(
        context: typer.Context,
        quick: Annotated[bool, typer.Option("--quick", "--tiny", help="Run a smoke test.")] = False,
        only: Annotated[str | None, typer.Option(metavar="GLOB...", help="Select configurations.")] = None,
        out: Annotated[Path | None, typer.Option(help="results/STUDY by default. Its rows are kept.")] = None,
        as_json: JsonFlag = False,
        **counts: int | None,
    ) -> int:
        run_count = counts.pop("runs") or (QUICK_RUN_COUNT if quick else study_class.default_run_count)
        overrides = {field: value for field, value in counts.items() if value}
        study = study_class(**{**(study_class.quick_budgets if quick else {}), **overrides})
        patterns = collect_only_values(context, only) or (study.quick_configurations if quick else ["*"])
        configurations = _select_configurations(study, patterns)
        gpu_name = None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
        # The settings include the hardware, because it changes both the timings and the rounding.
        settings = {"study": name, "quick": quick} | dataclasses.asdict(study) | describe_machine(gpu_name)
        store = ResultStore(out or Path("results", f"{name}-quick" if quick else name))
        try:
            with store.open(settings):
                _measure_missing_runs(study, configurations, run_count, store)
                _write_report(study, settings, store, as_json)
        except KeyboardInterrupt:
            print(f"bench: interrupted; the same command resumes from {store.directory}", file=sys.stderr)
            return INTERRUPTED_STATUS
        return 0

    defaults = {"runs": study_class.default_run_count} | dataclasses.asdict(study_class())
    *parameters, _ = inspect.signature(run_study).parameters.values()
    parameters += [_make_count_option(field, default) for field, default in defaults.items()]
    run_study.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    # The marker \b stops Typer from rewrapping a paragraph.
    description = str(inspect.getdoc(inspect.getmodule(study_class))).replace("\n\n", "\n\n\b\n")
    epilog = "\n  ".join(["\b\nConfigurations:", *study_class().get_configurations()])
    app = make_app()
    app.command(help=description, epilog=epilog)(run_study)
    return app


def _select_configurations(study: Study, patterns: Sequence[str]) -> dict[str, Any]:
    configurations = study.get_configurations()
    labels: set[str] = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(configurations, pattern)):
            raise typer.BadParameter(f"no configuration matches --only {pattern!r}; --help lists them")
        labels.update(matches)
    return {label: configuration for label, configuration in configurations.items() if label in labels}


def _measure_missing_runs(
    study: Study, configurations: Mapping[str, Any], run_count: int, store: ResultStore
) -> None:
    rows, start_time = store.read_rows(), time.perf_counter()
    completed = set(zip(rows.configuration, rows.run, strict=True))
    missing = [
        (label, run_index)
        for label, configuration in configurations.items()
        for run_index in range(run_count if study.is_stochastic(configuration) else 1)
        if (label, run_index) not in completed
    ]
    new_rows = study.measure_runs([(configurations[label], run_index) for label, run_index in missing])
    for row_count, ((label, run_index), row) in enumerate(zip(missing, new_rows, strict=True), 1):
        store.append_row({"configuration": label, "run": run_index} | row)
        elapsed = time.perf_counter() - start_time
        print(f"{elapsed:4.0f} s  {row_count}/{len(missing)}  {label}, run {run_index}", file=sys.stderr)


def _write_report(study: Study, settings: Mapping[str, Any], store: ResultStore, as_json: bool) -> None:
    """Reports all rows in `store`, including those of earlier invocations."""
    rows, versions = store.read_rows(), get_versions()
    order = {label: index for index, label in enumerate(study.get_configurations())}
    rows = rows.sort_values("configuration", key=lambda labels: labels.map(order), kind="stable")
    tables = study.make_tables(rows)
    sections = [table.to_markdown() for table in tables]
    if settings["quick"]:
        sections.append(TINY_WARNING)
    footer = ", ".join(f"{name} {value}" for name, value in {**settings, **versions}.items() if value)
    markdown = "\n\n".join([*sections, footer])
    (store.directory / "table.md").write_text(markdown + "\n", encoding="utf-8")
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    study.draw_figure(figure, rows)
    figure.savefig(store.directory / "figure.png", dpi=130)

    report = {"settings": settings, "versions": versions, "tables": [table.to_dict() for table in tables]}
    report["rows"] = json.loads(rows.to_json(orient="records"))
    print(json.dumps(report, indent=2) if as_json else markdown)
