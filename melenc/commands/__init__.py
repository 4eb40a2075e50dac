"""One module per subcommand: its docstring is the help, and it has `add_arguments(parser)` and `run(arguments)`."""
