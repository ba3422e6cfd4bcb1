"""`reprieve report`, which turns a journal into figures and an HTML page."""
