"""Optional plugins on the public hooks. One is imported only if its setting switches it on."""
