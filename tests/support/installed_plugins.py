"""Installs a plugin through an entry point."""


def install(site, target):
    (site / "site_plugin-1.dist-info").mkdir()
    (site / "site_plugin-1.dist-info/METADATA").write_text("Name: site-plugin\nVersion: 1\n")
    (site / "site_plugin-1.dist-info/entry_points.txt").write_text(f"[reprieve]\nsite = {target}\n")
