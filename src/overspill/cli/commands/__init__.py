"""The implementations of the commands. `overspill.cli.app` gives them their names."""
