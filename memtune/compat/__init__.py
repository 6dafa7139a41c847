"""Every use of another library's private names, and every patch of one."""
