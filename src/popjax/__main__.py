"""Makes `python -m popjax` the `popjax` command."""

from popjax.cli import main

main()
