"""The `denseloop` command. Each subcommand is a module, listed in `main.COMMANDS`."""
