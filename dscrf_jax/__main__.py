"""Makes `python -m dscrf_jax` run the `dscrf` command."""

from dscrf_jax.cli.main import main

if __name__ == "__main__":
    main()
