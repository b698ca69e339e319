"""Text, HTML and exports of results computed elsewhere."""
