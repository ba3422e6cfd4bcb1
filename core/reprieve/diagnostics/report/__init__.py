"""`reprieve report`, which turns a run's history into figures and an HTML page.

The data flows one way. `clock` repairs the times, `time_breakdown` divides each attempt's time into
parts, `summary` collects the figures, `advice` says what to change, and `page` draws it all.
"""
