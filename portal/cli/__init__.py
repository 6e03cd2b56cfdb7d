"""The command line: its entry point, the bases of commands, the API client and input files."""
