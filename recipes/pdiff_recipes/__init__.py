"""The recipes that ship with pdiff, as YAML files."""
