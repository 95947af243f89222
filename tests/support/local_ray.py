"""The environment of a Ray cluster that stays on this machine."""

import secrets


def local_ray_env(home):
    """`home` is a folder of the test's own."""
    # With no such file, Ray asks the clouds' metadata addresses where it is, even with no reports.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # `ray start` would report that reports are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on the loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
