"""The command line. It never imports JAX for a benchmark: each group is measured in a child process."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from bench import machine, report
from bench.arguments import JsonFlag, collect_only_values, make_app
from bench.processes import CPU_ONLY_ENVIRON, ChildError, UnavailableError, iterate_in_child
from bench.timing import Options


class Benchmark(NamedTuple):
    """Describes a benchmark without importing it."""

    module: str
    summary: str
    groups: tuple[str, ...]
    """The values of `--only`. The generator `measure_GROUP` in `module` yields the rows of each."""
    core_count: int | None = 1
    environ: Mapping[str, str] = CPU_ONLY_ENVIRON
    timeout_seconds: float | None = None
    """The rows that are measured before the timeout are kept."""


BENCHMARKS = {
    "throughput": Benchmark("throughput", "steps/s, against gymnax and Java", ("cartpole", "mario")),
    "cma": Benchmark("cma", "CMA-ES ask and tell, against evosax and pycma", ("ask_and_tell",)),
    "cores": Benchmark("cores", "a whole Mario run on two cores, against one", ("training",), core_count=2),
    "startup": Benchmark("startup", "whole processes, from a cold start", ("imports", "cartpole", "mario")),
    "shapes": Benchmark(
        "shapes", "other sizes and networks", ("cartpole", "mario", "studies", "training", "avx2", "tenfold")
    ),
    "foreign": Benchmark("third_party", "gymnax environments and Flax modules", ("environments", "modules")),
    "brax": Benchmark("brax", "Brax, against evosax's BraxProblem", ("mixed", "long"), core_count=2),
    "low-rank": Benchmark(
        "low_rank", "open-es at rank 1 on a large MLP, against evosax", ("throughput", "learning")
    ),
    "qd": Benchmark(
        "quality_diversity",
        "MAP-Elites against QDax; the sphere against pyribs; the maze",
        ("speed", "sphere", "maze"),
    ),
    "simulators": Benchmark(
        "simulators", "Box2D and Atari, against a Gymnasium loop", ("lunar_lander", "frostbite"), core_count=2
    ),
    "lander": Benchmark("lander", "LunarLander's speed and scores, against Box2D", ("policies", "pilots")),
    "cluster": Benchmark("cluster", "Mario on two processes, against one", ("training",), core_count=2),
    "tpg": Benchmark("tpg", "program graphs, against PyTPG and plain Python", ("cartpole", "lunar_lander")),
    "kernels": Benchmark("kernels", "GPU kernel resources and compile time; needs no GPU", ("built_in",)),
    "gpu": Benchmark(
        "gpu",
        "the GPU kernel against xla, gymnax, evosax and the CPU, within 8 minutes",
        ("training", "cartpole", "mario", "sweep", "mario_baseline"),
        core_count=None,
        environ={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        timeout_seconds=460,
    ),
}
STUDY_SUMMARIES = {
    "strategies": "popjax's strategies on Mario, Pendulum and MountainCar",
    "curriculum": "the published curriculum experiment on Mario, beside its results",
    "scaling": "the published scaling experiment: seconds per run, by network and population",
    "population": "how population size and network size affect the score on unseen levels",
    "es-vs-rl": "evolution against an actor-critic on CartPole: reward over time, CPU use, energy",
    "es-vs-rl-tuning": "selects the settings of the three methods of es-vs-rl",
}
DEFAULT_GROUPS = {"throughput": ("cartpole", "mario"), "cma": ("ask_and_tell",), "startup": ("imports",)}
PLOT_SUFFIXES = ".png", ".svg", ".pdf"

app = make_app()


def _format_epilog() -> str:
    benchmarks = [
        f"{name:12}{benchmark.summary}\n{'':12}groups: {', '.join(benchmark.groups)}"
        for name, benchmark in BENCHMARKS.items()
    ]
    studies = [f"{name:17}{summary}" for name, summary in STUDY_SUMMARIES.items()]
    return "\n".join(["\b\nBenchmarks:", *benchmarks, "\n\b\nStudies, each with its own --help:", *studies])


@app.command(epilog=_format_epilog())
def run_benchmark(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="A benchmark. By default, the headline groups.")] = None,
    only: Annotated[str | None, typer.Option(metavar="GROUP...", help="Run only these groups.")] = None,
    as_json: JsonFlag = False,
    plot: Annotated[Path | None, typer.Option(help="Also write a plot, as .png, .svg or .pdf.")] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the JSON. For gpu: results/gpu.json.")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Samples per measurement.")] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="Use tiny sizes, as a smoke test.")] = False,
) -> int:
    """Times popjax against baselines, on one core unless stated."""
    groups = _select_groups(name, collect_only_values(context, only))
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise typer.BadParameter(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, got {plot}")
    if name == "gpu":
        out = out or Path("results/gpu.json")
        plot = plot or out.with_suffix(".png")
    results = measure_groups(groups, tiny, rounds)
    json_text = json.dumps(results, indent=2)
    print(json_text if as_json else report.format_report(results))
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json_text + "\n")
    if plot and results["rows"]:
        report.plot_report(results, plot)
    for message in results["errors"]:
        print(f"bench: {message}", file=sys.stderr)
    return 1 if results["errors"] else 0


def _select_groups(name: str | None, requested_groups: Sequence[str]) -> list[tuple[str, str]]:
    if name is None:
        if requested_groups:
            raise typer.BadParameter("--only requires the name of a benchmark")
        return [(benchmark, group) for benchmark, groups in DEFAULT_GROUPS.items() for group in groups]
    if name not in BENCHMARKS:
        raise typer.BadParameter(f"there is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    groups = BENCHMARKS[name].groups
    for group in requested_groups:
        if group not in groups:
            raise typer.BadParameter(f"{name} has no group {group!r}; choose from {', '.join(groups)}")
    return [(name, group) for group in requested_groups or groups]


def measure_groups(groups: Sequence[tuple[str, str]], tiny: bool, round_count: int | None) -> dict[str, Any]:
    """Returns the report for pairs of a benchmark and a group. A failed group keeps its completed rows."""
    rows: list[dict[str, Any]] = []
    errors, start_time = [], time.time()
    cleared_targets = {"target": None, "bound": None, "met": None} if tiny else {}
    for name, group in groups:
        benchmark = BENCHMARKS[name]
        deadline = start_time + benchmark.timeout_seconds if benchmark.timeout_seconds else None
        generator, options = f"bench.{benchmark.module}:measure_{group}", Options(tiny, round_count, deadline)
        try:
            for row in iterate_in_child(generator, options, benchmark.core_count, benchmark.environ):
                print(f"{time.time() - start_time:4.0f} s  {name}: {row['case']}", file=sys.stderr)
                rows.append({"benchmark": name, "group": group} | row | cleared_targets)
        except ChildError as error:
            errors.append(str(error))
    gpu_name = next((row["facts"]["card"] for row in rows if "card" in row["facts"]), None)
    metadata = {"machine": machine.describe_machine(gpu_name), "versions": machine.get_versions()}
    return metadata | {"tiny": tiny, "seconds": time.time() - start_time, "rows": rows, "errors": errors}


def main(argv: Sequence[str]) -> int:
    """Runs the benchmark or the study that `argv` names, and returns the exit status."""
    try:
        if argv and argv[0] in STUDY_SUMMARIES:
            from bench.studies.command import make_study_app  # This imports JAX.

            return make_study_app(argv[0])(argv[1:], f"python -m bench {argv[0]}", standalone_mode=False)
        return app(argv, "python -m bench", standalone_mode=False)
    except typer.TyperException as error:
        print(f"bench: {error.format_message()}", file=sys.stderr)
        return error.exit_code
    except (ChildError, UnavailableError, OSError, ValueError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
