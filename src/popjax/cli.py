"""The command line: it parses, calls the library and prints. JAX is imported only once a command runs."""

import contextlib
import functools
import gc
import inspect
import json
import logging
import os
import signal
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, get_args

import platformdirs
import pydantic
import typer
from typer import Argument, Option

import popjax
from popjax import pretrained
from popjax.backends.registry import BACKENDS
from popjax.config.resolution import get_defaults
from popjax.config.settings import STOP_RULES, Settings, list_options
from popjax.envs.registry import ENVS
from popjax.policies.registry import POLICIES
from popjax.strategies.registry import STRATEGIES
from popjax.utils import setting_types, signals

CACHE_VARIABLE, DEFAULT_CACHE_DIRECTORY = "JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("popjax")
TRAINING_OPTIONS = {name for entry in ENVS for name in entry.training_options}
EVALUATION_OPTIONS = [name for name in list_options(ENVS) if name not in TRAINING_OPTIONS]
EVALUATION_FLAGS = "max_steps", "env_options", *EVALUATION_OPTIONS, "device"

app = typer.Typer(
    help="Evolve controllers for control tasks.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_exit_stack = contextlib.ExitStack()


def _parse_integer(text: str) -> int:
    """Parses an option that is not a setting by the rules of an integer setting."""
    try:
        return pydantic.TypeAdapter(setting_types.Int).validate_python(text)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(f"{text!r}: {reason}") from None


IntegerOption = functools.partial(Option, parser=_parse_integer, metavar="N")
POLICY_HELP = "A run directory, a policy file or pretrained:NAME."
PolicyArgument = Annotated[Path, Argument(metavar="POLICY", help=POLICY_HELP)]
EnvOption = Annotated[str | None, Option(help="The default is the one that it was trained on.")]
ImageOption = Annotated[Path, Option(help="The .png, .svg or .pdf to write.")]
COORDINATOR_HELP = "Cluster: where process 0 listens, on a trusted network."
CoordinatorOption = Annotated[str | None, Option(metavar="HOST:PORT", help=COORDINATOR_HELP)]
ProcessesOption = Annotated[int | None, Option(metavar="N", help="Cluster: the number of processes.")]
ProcessIdOption = Annotated[int | None, Option(metavar="I", help="Cluster: this process's index, from 0.")]
ClusterOption = Annotated[bool, Option("--cluster", help="Cluster: read these from SLURM or Open MPI.")]


def add_setting_flags(names: Iterable[str]) -> Callable[[Callable], Callable]:
    """Replaces a command's `**settings` with a flag for each of `names`. The library validates the values."""

    def make_flag(name: str) -> inspect.Parameter:
        field = Settings.model_fields[name]
        value_type = bool if bool in (field.annotation, *get_args(field.annotation)) else str
        option = Option(help=field.description, metavar="VALUE", show_default=False)
        annotation: Any = Annotated[value_type | None, option]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Any) -> Callable:
        *parameters, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*parameters, *map(make_flag, names)])
        return command

    return decorate


def _join_cluster(use_launcher: bool, *arguments: Any) -> None:
    """Calls `join_cluster(*arguments)` if any cluster flag is given."""
    if not use_launcher and all(argument is None for argument in arguments):
        return
    if not use_launcher and None in arguments:
        raise ValueError("give all of --coordinator, --processes and --process-id, or else --cluster")
    from popjax.distributed.cluster import join_cluster, leave_cluster

    _exit_stack.callback(leave_cluster)
    join_cluster(*arguments)


def _print_run(make_run: Callable[[], object]) -> None:
    with signals.handle_signals():
        try:
            print(make_run())
        except KeyboardInterrupt as interrupt:
            print(*getattr(interrupt, "__notes__", ["Stopped."]), file=sys.stderr)
            raise typer.Exit(128 + getattr(interrupt, "signal_number", signal.SIGINT)) from None


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"popjax {popjax.__version__}")
        raise typer.Exit


VersionOption = Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")]


@app.callback()
def _parse_global_options(version: VersionOption = False) -> None: ...


@app.command()
@add_setting_flags(name for name in Settings.model_fields if name != "env")
def train(
    env: Annotated[str | None, Argument(help=f"One of {', '.join(ENVS.names)}.")] = None,
    out: Annotated[str | None, Option(metavar="PATH", help="By default a new directory in runs/.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings. Flags override it.")] = None,
    coordinator: CoordinatorOption = None,
    processes: ProcessesOption = None,
    process_id: ProcessIdOption = None,
    cluster: ClusterOption = False,
    **settings: Any,
) -> None:
    """Evolve a policy and report its score. `popjax list` shows the defaults."""
    _join_cluster(cluster, coordinator, processes, process_id)
    _print_run(lambda: popjax.train(env, out=out, config=config, **settings))


@app.command()
@add_setting_flags([*STOP_RULES, "test_episodes", "device", "backend", "tensorboard", "hang_seconds"])
def resume(
    directory: Annotated[str, Argument(metavar="DIR", help="A run directory.")],
    coordinator: CoordinatorOption = None,
    processes: ProcessesOption = None,
    process_id: ProcessIdOption = None,
    cluster: ClusterOption = False,
    **settings: Any,
) -> None:
    """Continue from a run's last checkpoint. Stop rules count from the start of the run."""
    _join_cluster(cluster, coordinator, processes, process_id)
    _print_run(lambda: popjax.resume(directory, **settings))


@app.command("eval")
@add_setting_flags([*EVALUATION_FLAGS, "randomize", "backend"])
def evaluate(
    policy: PolicyArgument,
    env: EnvOption = None,
    episodes: Annotated[int | None, IntegerOption(help="On Mario, the test levels 1..N.")] = None,
    cell: Annotated[int | None, IntegerOption(help="The elite of this cell of the run's archive.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    **settings: Any,
) -> None:
    """Score a policy on test episodes, without a stall timeout."""
    result = popjax.load(policy, cell=cell).test(env, episodes, **settings)
    print(json.dumps(result.to_dict()) if as_json else result)


@app.command()
@add_setting_flags(EVALUATION_FLAGS)
def replay(
    policy: PolicyArgument,
    out: Annotated[Path, Option(help="The GIF to write.")] = Path("replay.gif"),
    env: EnvOption = None,
    level: Annotated[int | None, IntegerOption(metavar="SEED", help="A level or a test episode.")] = None,
    best: Annotated[int | None, IntegerOption(help="The best of N test episodes.")] = None,
    worst: Annotated[int | None, IntegerOption(help="The worst of N test episodes.")] = None,
    overlay: Annotated[bool, Option("--overlay", help="Mario: draw the sensors and buttons.")] = False,
    population: Annotated[bool, Option("--population", help="Mario: the last generation.")] = False,
    cell: Annotated[str | None, Option(metavar="N,...", help="These cells' elites, side by side.")] = None,
    elites: Annotated[int | None, IntegerOption(help="N diverse elites, side by side.")] = None,
    **settings: Any,
) -> None:
    """Make a GIF of a test episode: by default the best of the first 100, or of the run's own test."""
    settings |= {"level": level, "best": best, "worst": worst, "overlay": overlay, "population": population}
    print(f"{popjax.replay(policy, out, env=env, cell=cell, elites=elites, **settings)}\nWrote {out}")


@app.command()
def plot(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run directories.")],
    x: Annotated[str, Option("--x", metavar="AXIS", help="generation, frames or seconds.")] = "generation",
    out: ImageOption = Path("curves.png"),
) -> None:
    """Plot the learning curves of one run, finished or not, or compare several."""
    popjax.plot(*directories, x=x, out=out)
    print(f"Wrote {out}")


@app.command()
def graph(policy: PolicyArgument, out: ImageOption = Path("graph.png")) -> None:
    """Draw the program graph of a tpg run, and list its effective instructions."""
    print(f"{popjax.graph(policy, out).listing}\nWrote {out}")


@app.command("list")
def list_names() -> None:
    """Show the environments with their defaults, the policies, the strategies and the back ends."""
    registries = {"Environments": ENVS, "Policies": POLICIES, "Strategies": STRATEGIES, "Back ends": BACKENDS}
    for title, registry in registries.items():
        print(title)
        for entry in registry:  # type: ignore[attr-defined]
            print(f"  {entry.name:16}{entry.summary}")
            if registry is ENVS and not entry.prefix:
                defaults = get_defaults({"env": entry.name})
                names = [name for name in Settings.model_fields if name in defaults]
                text = ", ".join(f"{name}={json.dumps(defaults[name])}" for name in names)
                print(textwrap.indent(textwrap.fill(text, 96), " " * 4))
    print(f"Pretrained policies\n  {', '.join(pretrained.PREFIX + name for name in pretrained.list_names())}")


def _show_warning(message: Warning | str, *_: object) -> None:
    """JAX never repairs a truncated cache entry, so popjax's own cache is cleared when it reports one."""
    is_default_cache = os.environ[CACHE_VARIABLE] == DEFAULT_CACHE_DIRECTORY
    if is_default_cache and "persistent compilation cache entry" in str(message):
        for entry in Path(DEFAULT_CACHE_DIRECTORY).glob("*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()
    else:
        print(f"popjax: warning: {message}", file=sys.stderr)


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Omits the calls into a closed event loop that Orbax's pending writes make after a failure."""
    if not (unraisable.exc_type is RuntimeError and str(unraisable.exc_value) == "Event loop is closed"):
        sys.__unraisablehook__(unraisable)


def main() -> None:
    """Runs the `popjax` command, and exits the process.

    Only the command line enables the compilation cache: a library should not decide that for its host.
    """
    os.environ.setdefault(CACHE_VARIABLE, DEFAULT_CACHE_DIRECTORY)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    gc.set_threshold(100_000)  # Importing and tracing would spend up to a second on collections.
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    # When a write fails, Orbax raises the error, but also logs it and prints a traceback for each array.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable
    try:
        status = app(sys.argv[1:] or ["--help"], "popjax", standalone_mode=False)
    except (typer.TyperException, ValueError, OSError, MemoryError, FloatingPointError) as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        message = message.replace("\n", " ")
        print(f"popjax: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        status = getattr(error, "exit_code", 1)
    sys.stdout.flush()
    sys.stderr.flush()
    _exit_stack.close()
    # A normal exit would wait for any thread that is still compiling. Everything is on disk by now.
    os._exit(status or 0)
