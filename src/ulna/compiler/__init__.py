"""All that turns a graph into something that runs: placing its layers, compiling, saving and exporting."""
