"""Execute a study on Ray. This is the only package that imports Ray.

Ray reads some environment variables on import, so call `tabjepa.telemetry.configure_ray_environment` before importing
a module of this package.
"""
