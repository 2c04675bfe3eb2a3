"""One module a command. `ulna --help` imports them all, so each leaves heavy imports until it runs."""
