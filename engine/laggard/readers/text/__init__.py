"""Text as people save it: encodings, delimited tables, numbers and times."""
