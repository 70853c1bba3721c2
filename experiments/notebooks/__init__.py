"""The notebooks, and the command that renders them for the documentation site."""
