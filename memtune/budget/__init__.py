"""What a run may take: the limits that a user asks for, and the one `Budget` that they give."""
