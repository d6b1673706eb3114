"""msprof's own tables of operators, as CSV."""
