"""Every private, patched or version-dependent use of another library."""
