"""The flags and the files of Arm NN's ExecuteNetwork."""
