"""Every use of a private attribute of another library, one module a library."""
