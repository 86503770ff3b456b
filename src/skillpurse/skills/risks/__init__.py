"""Point a reviewer at lines that deserve a second look. This is an aid to review, and no guarantee."""
