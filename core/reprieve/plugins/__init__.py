"""The optional plugins, which are built on the public hooks.

`registry.py` imports a plugin's module only if a setting switches that plugin on. It also
runs their checks of the set-up, for which there is no hook.
"""
