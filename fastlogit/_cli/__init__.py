"""The `fastlogit` command: arguments and printing. A subcommand is a module with `run_command`."""
