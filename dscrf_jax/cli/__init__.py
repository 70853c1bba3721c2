"""The `dscrf` command. It parses flags, reads files, calls the library and prints; it decides nothing about models.

`main.COMMANDS` maps each subcommand to a dataclass of options and to the function that runs it. The dataclasses are in
`_options` and `_system_options`, which import neither JAX nor NumPy, so that `--help` is fast. Each command's function
is in the module of the command's name, which is imported only when that command runs.
"""
