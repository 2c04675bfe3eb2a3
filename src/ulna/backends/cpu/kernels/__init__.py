"""The loop nest of each primitive. One nest serves every target, which supplies its steps through `recipes`."""
