"""The checks of `cannstream doctor`. None changes a file, and none stops the others."""
