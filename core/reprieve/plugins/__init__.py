"""The optional plugins, which are built on the public hooks.

`registry.py` imports a plugin's module only if a setting switches that plugin on.
"""
