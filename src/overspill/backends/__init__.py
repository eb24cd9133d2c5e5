"""The ops that a model may call, and the back ends that record them as graphs and run those on a CPU or a GPU."""
