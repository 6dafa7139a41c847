"""What a project was searched on, and whether a search that resumes it is still the same one."""
